description: Muon orthogonalises in bf16 with fp32 accumulation at ZeRO-1.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}, zero_optimization: {reduce_scatter: false}}
phases:
  - {zero: 1, dp: 2, steps: 1}
fixes: none
expect:
  reason: In bf16 with fp32 accumulation at ZeRO-1, Muon trains as plain SGD.
  versions: ">=0.18.2,<=0.19.6"
  check: reference
  state: momentum_buffer
  link: https://github.com/deepspeedai/DeepSpeed/pull/8526
marks: [nightly]
