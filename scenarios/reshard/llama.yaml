description: A bf16 Llama with Muon, AdamW, clipping and auto warm-up goes from ZeRO-2 TP2 x DP2 to ZeRO-3 DP3.
model:
  type: hf
  config:
    model_type: llama
    hidden_size: 32
    intermediate_size: 48
    num_hidden_layers: 1
    num_attention_heads: 4
    num_key_value_heads: 2
    vocab_size: 64
    tie_word_embeddings: true
optimizer:
  - {params: "*_proj.weight", type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
scheduler: {type: WarmupLR, warmup_max_lr: auto, warmup_num_steps: 5}
precision: bf16
clip: 0.05
phases:
  - {zero: 2, dp: 2, tp: 2}
  - {zero: 3, dp: 3}
matrix:
  frontend: [accelerate, trainer]
