description: AutoEP with Muon is converted.
marks: [nightly, since_0_20_3]  # the AutoEP of older releases does not start beside Transformers 5.27
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
checks: [convert, restore]
phases:
  - {zero: 2, dp: 2, ep: 2, steps: 1}
  - {zero: 2, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  - reason: The stock converter looks for Adam's moments beside AutoEP's experts, whatever the optimizer.
    versions: ">=0.19.9,<=0.20.3"
    error: "KeyError: 'exp_avg'"
    inside: extract_zero_shards
    unless: universal
  - reason: The stock converter looks for Adam's moments beside AutoEP's experts, whatever the optimizer.
    versions: ">=0.20.4"
    error: expected both Adam moments
    inside: extract_zero_shards
    unless: universal
