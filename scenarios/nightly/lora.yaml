description: >
  LoRA restarts and then moves through every stage, under each front end. The groups are Trainer's, and the second has
  only frozen members.
marks: [nightly]
model:
  type: hf
  config: {model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 2, vocab_size: 47, tie_word_embeddings: true}
  lora: {r: 2, lora_alpha: 4, lora_dropout: 0.05, target_modules: all-linear}
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2, weight_decay: 0.1}
  - {type: adamw, lr: 1e-2, weight_decay: 0}
clip: 0.01
phases:
  - {zero: 3, dp: 2, steps: 2, zero_init: true}
  - {zero: 3, dp: 2, steps: 1, resume: native}
  - {zero: 0, dp: 1, steps: 1}
  - {zero: 1, dp: 2, steps: 1}
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 3, dp: 1, steps: 1}
matrix:
  frontend: [deepspeed, accelerate, trainer]
  precision: [fp32, bf16]
