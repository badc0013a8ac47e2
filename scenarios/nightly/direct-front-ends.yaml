description: Accelerate's load_state and Trainer's resume_from_checkpoint take their own folders at another layout.
marks: [nightly]
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
phases:
  - {zero: 2, dp: 2}
  - {zero: 3, dp: 3, accumulate: 2, resume: direct}
  - {zero: 1, dp: 1, resume: direct}
matrix:
  frontend: [accelerate, trainer]
  scheduler:
    - {type: WarmupDecayLR, warmup_max_lr: auto, warmup_num_steps: 2, total_num_steps: 12}
    - {type: ExponentialLR, gamma: 0.8}
