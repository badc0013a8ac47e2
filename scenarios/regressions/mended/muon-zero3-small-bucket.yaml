description: At ZeRO-3, Muon orthogonalises a matrix that is larger than the reduce bucket.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
deepspeed: {zero_optimization: {reduce_bucket_size: 300}}
phases:
  - {zero: 3, dp: 1, steps: 1}
fixes: none
expect:
  reason: ZeRO-3 skips Muon for a matrix that is larger than the reduce bucket.
  versions: ">=0.19.2,<=0.19.6"
  check: reference
  state: momentum_buffer
# 0.18.2 has no Muon at ZeRO-3.
marks: [nightly, since_0_19_2]
