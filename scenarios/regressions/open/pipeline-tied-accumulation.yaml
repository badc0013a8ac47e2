description: A ZeRO-1 pipeline with offload sums its tied layer's gradients, which it keeps in fp32.
model: {type: transformer, hidden: 6, heads: 2, vocab: 12, tied: true}
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}, data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 1, dp: 1, pp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: "At ZeRO-1 with offload and `grad_accum_dtype: fp32`, a pipeline does not sum a tied layer's gradients, so its copies drift apart."
  versions: ">=0.18.2"
  check: reference
  state: exp_avg
  unless: pipeline-tied
