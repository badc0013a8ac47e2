description: Layers that DTensor splits move to and from AutoTP's, and between FSDP2 with and without TP.
marks: [nightly]
model: {}
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
clip: 0.05
phases:
  - {zero: 1, dp: 1, tp: 2, steps: 1}
  - {engine: fsdp2, dp: 2, tp: 2, steps: 1}
  - {engine: fsdp2, dp: 3, steps: 1}
  - {engine: fsdp2, dp: 1, tp: 2, steps: 1}
  - {zero: 2, dp: 1, tp: 2, steps: 1}
matrix:
  precision: [fp32, bf16]
  model:
    - {type: transformer, hidden: 6, layers: 1, heads: 2, tied: true, frozen: ["*.k_proj.*"]}  # 3 rows: uneven shards
    - type: hf
      config: {model_type: llama, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 4,
               num_key_value_heads: 2, vocab_size: 41}
