description: A run goes back past its newest save, with another clip.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: WarmupLR, warmup_min_lr: 1e-3, warmup_max_lr: 1e-2, warmup_num_steps: 6}
clip: 0.05
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1, resume: native}
  - {zero: 3, dp: 1, steps: 2, clip: 0.1, load: {phase: 0}}
