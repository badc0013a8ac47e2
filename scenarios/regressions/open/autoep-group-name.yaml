description: AutoEP goes to another EP degree in bf16 with fp32 sums.
marks: [nightly, since_0_20_3]  # the AutoEP of older releases does not start beside Transformers 5.27
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 1, dp: 2, ep: 2, steps: 1}
  - {zero: 1, dp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The universal loader gives the experts' group its old name, under which BF16_Optimizer then looks for a process group that does not exist.
  versions: ">=0.19.9"
  check: restore
  state: name
  error: expert parallel group is not initialized
  unless: universal
