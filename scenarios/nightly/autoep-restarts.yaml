description: AutoEP loads its own checkpoint, with groups that DeepSpeed splits for the experts.
marks: [nightly]
model:
  type: hf
  config: {model_type: qwen3_moe, hidden_size: 16, moe_intermediate_size: 8, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2, vocab_size: 47, num_experts: 6, num_experts_per_tok: 2, gradient_checkpointing: true}
optimizer:
  - {params: "*.w1", type: nadam, lr: 2e-2}
  - {params: matrices, type: nadam, lr: 1e-2}
  - {type: nadam, lr: 1e-3}
clip: 0.05
phases:
  - {dp: 2, steps: 2}
  - {dp: 2, steps: 1, resume: native}
deepspeed: {zero_optimization: {stage: 0}, expert_parallel: {enabled: true, autoep_size: 2}}
matrix:
  deepspeed.zero_optimization.stage: [0, 1, 2, 3]
  precision: [fp32, bf16]
