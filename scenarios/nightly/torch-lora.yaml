description: LoRA's adapters on a tied Llama go from ZeRO-3 to FSDP2 and back, in bf16.
marks: [nightly]
model:
  type: hf
  config: {model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 4,
           vocab_size: 41, tie_word_embeddings: true}
  lora: {r: 2}
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
phases:
  - {zero: 3, dp: 2, steps: 2}
  - {engine: fsdp2, dp: 2, steps: 1}
  - {engine: fsdp2, dp: 1, steps: 1}
  - {zero: 2, dp: 2, steps: 1}
matrix: {frontend: [deepspeed, accelerate, trainer]}
