description: OneCycle takes a range for each group.
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
scheduler: {type: OneCycle, cycle_min_lr: [1e-3, 1e-4], cycle_max_lr: [1e-2, 1e-3], cycle_momentum: false}
kernels: portable  # stock FusedAdam has a defect of its own at ZeRO-0: fused-adam-steps
phases:
  - {zero: 0, dp: 1, steps: 2}
fixes: none
expect:
  reason: OneCycle sets each group's learning rate to the whole list that it was given.
  versions: ">=0.18.2,<=0.19.2"
  error: "can't multiply sequence"
marks: [nightly]
