description: Transformers models with dropout, tied heads and biases change stage and DP.
model: {type: hf, config: {}}
optimizer:
  - {params: matrices, type: adamw, lr: 1e-3, weight_decay: 0.1}
  - {type: adamw, lr: 1e-3, weight_decay: 0}
clip: 0.05
phases:
  - {zero: 3, dp: 2, steps: 2}
  - {zero: 1, dp: 3, steps: 2}
matrix:
  model.config:
    - {model_type: gpt2, n_embd: 16, n_layer: 1, n_head: 2, n_positions: 16, vocab_size: 64}
    - {model_type: gpt_neox, hidden_size: 32, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 2, vocab_size: 64}
