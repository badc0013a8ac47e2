description: AutoEP loads its own checkpoint at another EP degree on the same ranks.
marks: [since_0_20_3]  # the AutoEP of older releases does not start beside Transformers 5.27
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, ep: 2, steps: 1}
  - {zero: 2, dp: 2, steps: 1, resume: direct}
matrix: {fixes: [none, all]}
expect:
  reason: DeepSpeed checks only the DP size, so at another EP degree each rank silently takes the master weights and moments of other experts.
  versions: ">=0.19.9"
  check: restore
  state: exp_avg
  unless: direct
