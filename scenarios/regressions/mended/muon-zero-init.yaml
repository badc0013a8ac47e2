description: Muon finds its matrices in a model that was built under zero.Init.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
deepspeed: {zero_optimization: {reduce_bucket_size: 10000}}
phases:
  - {zero: 3, dp: 1, steps: 1, zero_init: true}
fixes: none
expect:
  reason: Under zero.Init, Muon leaves every matrix to Adam.
  versions: ">=0.19.2,<=0.19.6"
  check: reference
  state: exp_avg
  link: https://github.com/deepspeedai/DeepSpeed/pull/8438
# 0.18.2 has no Muon at ZeRO-3.
marks: [nightly, since_0_19_2]
