description: The cosine schedule stays at its floor once it has ended.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: WarmupCosineLR, warmup_num_steps: 2, total_num_steps: 4}
kernels: portable  # stock FusedAdam has a defect of its own at ZeRO-0: fused-adam-steps
phases:
  - {zero: 0, dp: 1, steps: 5}
fixes: none
expect:
  reason: WarmupCosineLR climbs again after its last step.
  versions: ">=0.18.2,<=0.19.2"
  check: reference
  state: lr
marks: [nightly]
