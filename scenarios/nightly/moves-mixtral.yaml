description: Mixtral under AutoEP moves between EP degrees, DP sizes and stages.
marks: [nightly]
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 0, num_training_steps: 8}
clip: 0.05
phases: [{zero: 2, dp: 2, ep: 2}, {zero: 2, dp: 2}]
matrix:
  phases:
    - [{zero: 2, dp: 2, ep: 2, steps: 2}, {zero: 2, dp: 2, steps: 2}]
    - [{zero: 0, dp: 2, ep: 2, steps: 2}, {zero: 3, dp: 3, steps: 2}]
    - [{zero: 3, dp: 4, ep: 2, steps: 2}, {zero: 0, dp: 1, steps: 2}]
    - [{zero: 1, dp: 1, steps: 2}, {zero: 3, dp: 4, ep: 2, steps: 2}]
  phases.1.resume: [universal, direct]
  optimizer:
    - [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - {type: nadam, lr: 1e-2}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
