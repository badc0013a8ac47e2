description: The optimizer's first step in bf16 without ZeRO is its step 1.
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
phases:
  - {zero: 0, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: In half precision at ZeRO-0 the optimizer steps once on zeros, so Adam's first update is a quarter too small.
  versions: ">=0.18.2"
  check: reference
  state: step
  unless: zero0-dummy-step
