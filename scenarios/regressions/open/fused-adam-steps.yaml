description: Without ZeRO, FusedAdam counts the steps of every parameter. It needs a compiler, so it runs in the nightly.
marks: [nightly, since_0_20_3]
kernels: native
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 0, dp: 1, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: At ZeRO-0, FusedAdam advances only the step count of each group's last parameter.
  versions: ">=0.20.3"
  check: reference
  state: step
  unless: fused-adam-steps
