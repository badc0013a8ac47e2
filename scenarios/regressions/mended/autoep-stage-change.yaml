description: A universal checkpoint of AutoEP from ZeRO-2 loads at ZeRO-3.
marks: [nightly, since_0_20_3]  # the AutoEP of older releases does not start beside Transformers 5.27
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-2}
getters: false  # with two groups they have a defect of their own
phases:
  - {zero: 2, dp: 2, ep: 2, steps: 1}
  - {zero: 3, dp: 2, ep: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: A universal checkpoint of AutoEP from ZeRO-2 lacks the model files that ZeRO-3 looks for.
  versions: ">=0.19.9,<=0.20.3"
  error: "loading: AssertionError"
  inside: check_ckpt_list
  unless: universal
