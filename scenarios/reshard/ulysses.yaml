description: Ulysses leaves checkpoints as they are. ZeRO divides the state among the SP and the DP ranks alike.
model:
  type: hf
  config: {model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 4, num_key_value_heads: 2, vocab_size: 47}
optimizer: {type: adamw, lr: 1e-2}
clip: 0.05
phases:
  - {zero: 2, dp: 1, sp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1, resume: native}
  - {zero: 3, dp: 1, sp: 2, steps: 1}
  - {zero: 1, dp: 1, steps: 1}
