description: Under Accelerate, each group warms up to its own learning rate.
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
scheduler: {type: WarmupLR, warmup_max_lr: auto, warmup_num_steps: 4}
frontend: accelerate
phases:
  - {zero: 2, dp: 1, steps: 4}
matrix: {fixes: [none, all]}
expect:
  reason: Accelerate fills an automatic warm-up peak with one number for all groups.
  versions: ">=0.18.2"
  check: reference
  state: lr
  unless: warmup-lr
  link: https://github.com/deepspeedai/DeepSpeed/issues/7713
