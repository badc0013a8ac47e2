description: An overflow before the save and one after it skip their steps, and the loss scale follows across the resume.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
scheduler: {type: ExponentialLR, gamma: 0.9}
precision: fp16
overflow: [2, 5]
clip: 0.05
phases:
  - {zero: 2, dp: 2}
  - {zero: 3, dp: 3}
  - {zero: 0, dp: 2, steps: 2}
