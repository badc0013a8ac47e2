description: A universal checkpoint from ZeRO-2 loads at ZeRO-3.
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 3, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: A universal checkpoint from ZeRO-2 does not load at ZeRO-3.
  versions: ">=0.18.2,<=0.20.3"
  error: "loading: AssertionError"
  inside: check_ckpt_list
  unless: universal
