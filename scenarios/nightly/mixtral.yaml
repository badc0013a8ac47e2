description: Mixtral's grouped matrix product has no fp64 form, so the reference takes that one in fp32.
marks: [nightly]
model:
  type: hf
  config: {model_type: mixtral, hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, num_attention_heads: 4, num_key_value_heads: 2, vocab_size: 47, num_local_experts: 4}
optimizer: {type: adamw, lr: 1e-3}
phases: [{zero: 2, dp: 2, steps: 2}, {zero: 3, dp: 3, steps: 2}]
