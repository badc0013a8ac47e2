description: Without a stated peak, each group warms up to its own learning rate.
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
scheduler: {type: WarmupLR, warmup_num_steps: 4}
kernels: portable  # stock FusedAdam has a defect of its own at ZeRO-0: fused-adam-steps
phases:
  - {zero: 0, dp: 1, steps: 4}
fixes: none
expect:
  reason: WarmupLR without a peak gives every group the first one's.
  versions: ">=0.18.2,<=0.19.2"
  check: reference
  state: lr
  link: https://github.com/deepspeedai/DeepSpeed/pull/8171
marks: [nightly]
