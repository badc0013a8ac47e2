description: At ZeRO-3, Muon runs once on the accumulated gradient.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
deepspeed: {zero_optimization: {reduce_bucket_size: 10000}}
phases:
  - {zero: 3, dp: 1, steps: 1, accumulate: 2}
fixes: none
expect:
  reason: ZeRO-3 runs Muon on each micro-batch.
  versions: ">=0.19.2,<=0.19.6"
  check: reference
  state: momentum_buffer
  link: https://github.com/deepspeedai/DeepSpeed/issues/8443
# 0.18.2 has no Muon at ZeRO-3.
marks: [nightly, since_0_19_2]
