description: Each ZeRO-3 sub-group counts its own steps after a universal resume.
optimizer: {type: adamw, lr: 1e-2}
deepspeed: {zero_optimization: {sub_group_size: 100}}
kernels: portable  # FusedAdam counts in ints, which cannot be shared
phases:
  - {zero: 3, dp: 1, steps: 2}
  - {zero: 3, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO-3's universal loader shares one step count among sub-groups, and each advances it.
  versions: ">=0.18.2,<=0.20.3"
  check: continue
  state: step
  unless: universal
