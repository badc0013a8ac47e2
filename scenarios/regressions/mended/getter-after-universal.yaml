description: A script reads the master weights right after a universal load.
marks: [nightly]
fixes: none
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 2, dp: 1, steps: 1}
expect:
  reason: A universal load at ZeRO-1/2 points each parameter's link at one of Adam's moments, which safe_get_full_fp32_param then gives.
  versions: ">=0.18.2,<=0.19.6"
  check: restore
  state: fp32
