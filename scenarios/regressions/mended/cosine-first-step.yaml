description: Every group starts the cosine warm-up from zero.
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
scheduler: {type: WarmupCosineLR, warmup_num_steps: 2, total_num_steps: 8}
kernels: portable  # stock FusedAdam has a defect of its own at ZeRO-0: fused-adam-steps
phases:
  - {zero: 0, dp: 1, steps: 4}
fixes: none
expect:
  reason: WarmupCosineLR runs the first step of every group but the first at its full rate.
  versions: "==0.18.2"
  check: reference
  state: fp32
  link: https://github.com/deepspeedai/DeepSpeed/pull/7969
marks: [nightly]
