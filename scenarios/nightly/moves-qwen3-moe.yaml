description: Qwen3-MoE under AutoEP, in bf16, moves between EP degrees, DP sizes and stages.
marks: [nightly]
model:
  type: hf
  config: {model_type: qwen3_moe, hidden_size: 16, moe_intermediate_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 1, head_dim: 8, vocab_size: 23, num_experts: 4, num_experts_per_tok: 2}
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 0, num_training_steps: 8}
precision: bf16
phases: [{zero: 3, dp: 2}, {zero: 3, dp: 2, ep: 2}]
matrix:
  phases:
    - [{zero: 3, dp: 2, steps: 2}, {zero: 3, dp: 2, ep: 2, steps: 2}]
    - [{zero: 1, dp: 4, ep: 2, steps: 2}, {zero: 0, dp: 2, ep: 2, steps: 2}]
    - [{zero: 0, dp: 2, ep: 2, steps: 2}, {zero: 2, dp: 1, steps: 2}]
  phases.1.resume: [universal, direct]
  optimizer:
    - [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - {type: nadam, lr: 1e-2}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
