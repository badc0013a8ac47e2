description: Under Ulysses, Muon's gradients are clipped by the norm of the whole rows' gradient.
marks: [nightly]
model:
  type: hf
  config: {model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 4, num_key_value_heads: 2, vocab_size: 47}
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
clip: 0.05
phases:
  - {zero: 0, dp: 1, sp: 2, steps: 2}
  - {zero: 1, dp: 1, steps: 1}
matrix:
  phases.0.zero: [0, 1, 2, 3]
