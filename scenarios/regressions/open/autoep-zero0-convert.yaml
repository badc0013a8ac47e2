description: AutoEP that was saved at ZeRO-0 is converted.
marks: [nightly, since_0_20_3]  # the AutoEP of older releases does not start beside Transformers 5.27
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 16, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, num_key_value_heads: 2, vocab_size: 23, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-2}
kernels: portable  # with FusedAdam, the defect of fused-adam-steps strikes first
phases:
  - {zero: 0, dp: 2, ep: 2, steps: 1}
  - {zero: 1, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The stock converter takes the optimizer files of ZeRO-0's EP ranks for ZeRO's shards.
  versions: ">=0.19.9"
  error: "KeyError: 'optimizer_state_dict'"
  inside: _get_zero_stage
  unless: universal
