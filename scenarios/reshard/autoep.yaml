description: AutoEP's experts go from ZeRO-3 to ZeRO-1 through a conversion, and on to one rank from the shards.
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
phases:
  - {zero: 3, dp: 2, ep: 2, steps: 2}
  - {zero: 1, dp: 2, ep: 2, steps: 1}
  - {zero: 0, dp: 1, steps: 1, resume: direct}
