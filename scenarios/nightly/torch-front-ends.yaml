description: Under Accelerate and Trainer, a tied Llama moves among ZeRO, FSDP2 and HSDP, and among DDP's sizes.
marks: [nightly]
model:
  type: hf
  config: {model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 4,
           vocab_size: 41, tie_word_embeddings: true}
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
scheduler: {type: "transformers:get_cosine_schedule_with_warmup", num_warmup_steps: 0, num_training_steps: 12}
clip: 0.05
phases: []
matrix:
  frontend: [accelerate, trainer]
  precision: [fp32, bf16]
  phases:
    - - {zero: 3, dp: 2, steps: 1}
      - {engine: fsdp2, dp: 2, steps: 1}
      - {engine: fsdp2, dp: 2, steps: 1}
      - {engine: fsdp2, dp: 4, replicas: 2, accumulate: 2, steps: 1}
      - {zero: 2, dp: 2, steps: 1}
    - - {engine: ddp, dp: 2, steps: 1}
      - {engine: ddp, dp: 2, steps: 1}
      - {engine: ddp, dp: 1, accumulate: 2, steps: 1}
