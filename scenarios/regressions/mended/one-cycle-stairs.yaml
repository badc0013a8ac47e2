description: OneCycle moves in as many stairs as it is told to.
optimizer: {type: adamw, lr: 1e-2}
scheduler:
  type: OneCycle
  cycle_min_lr: 1e-3
  cycle_max_lr: 1e-2
  cycle_first_step_size: 4
  cycle_first_stair_count: 2
  cycle_momentum: false
kernels: portable  # stock FusedAdam has a defect of its own at ZeRO-0: fused-adam-steps
phases:
  - {zero: 0, dp: 1, steps: 2}
fixes: none
expect:
  reason: OneCycle ignores its stair counts.
  versions: ">=0.18.2,<=0.19.2"
  check: reference
  state: lr
marks: [nightly]
