description: AutoEP counts its steps after a universal resume at ZeRO-3.
marks: [nightly, since_0_20_3]  # the AutoEP of older releases does not start beside Transformers 5.27
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-2}
kernels: portable  # FusedAdam counts in ints, which cannot be shared
phases:
  - {zero: 3, dp: 2, ep: 2, steps: 1}
  - {zero: 3, dp: 2, ep: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: AutoEP's experts are a sub-group of their own at ZeRO-3, and the universal loader gives all sub-groups the first one's options and one step count, which each advances.
  versions: ">=0.19.9,<=0.20.3"
  check: [restore, reference]
  unless: universal
