description: DeepSpeed's Lion is element-wise, and so moves between any layouts.
model: {type: transformer, hidden: 16, layers: 1}
optimizer:
  - {params: matrices, type: lion, lr: 1e-3, weight_decay: 0.1}
  - {type: lion, lr: 1e-4, betas: [0.8, 0.9]}
clip: 0.1
phases:
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 3, dp: 3, steps: 2}
  - {zero: 2, dp: 2, steps: 2}
