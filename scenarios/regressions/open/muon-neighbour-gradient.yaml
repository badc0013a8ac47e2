description: In bf16 with fp32 accumulation, a bias that is reduced in one bucket with a Muon matrix keeps its gradient.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}, zero_optimization: {reduce_bucket_size: 10000}}
phases:
  - {zero: 2, dp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: With fp32 accumulation, ZeRO-2 gives a parameter beside a Muon matrix a gradient of zero.
  versions: ">=0.19.9"
  check: reference
  state: gradient
  unless: muon-accumulation
# Older releases stop at muon-zero2-fp32-accumulation first.
marks: [since_0_19_9]
