description: Accelerate and Trainer resume at another layout, with each way of giving them an optimizer and a schedule.
marks: [nightly]
optimizer: []
clip: 0.05
phases:
  - {zero: 2, dp: 2, accumulate: 2}
  - {zero: 3, dp: 3}
matrix:
  frontend: [accelerate, trainer]
  optimizer:
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-5}]
    - [{params: matrices, type: adagrad, lr: 1e-2}, {type: adagrad, lr: 1e-3}]
  scheduler:
    - {type: WarmupDecayLR, warmup_max_lr: auto, warmup_num_steps: 2, total_num_steps: 8}
    - {type: WarmupLR, warmup_max_lr: [0.01, 1e-4], warmup_num_steps: 4}
    - {type: ExponentialLR, gamma: 0.8}
    - null
