description: Muon and AdamW pass through every stage and number of ranks with no conversion, beside odd parameters.
model:
  type: tensors
  shapes: [[5, 7], [1], [], [0], [4, 3], [9], [2, 3, 2], [6]]
  frozen: [tensors.4.weight]
  tied: true
  buffers: true
optimizer:
  - {params: matrices, type: muon, lr: 0.02, weight_decay: 0.1}
  - {type: adamw, lr: 1e-2, weight_decay: 0.1}
scheduler: {type: ExponentialLR, gamma: 0.9}
clip: 0.05
precision: bf16
phases:
  - {zero: 0, dp: 2, steps: 1}
  - {zero: 2, dp: 3, steps: 1, resume: direct}
  - {zero: 3, dp: 2, steps: 1, resume: direct, deepspeed: {zero_optimization: {sub_group_size: 4}}}
  - {zero: 1, dp: 3, steps: 1, resume: direct}
  - {zero: 0, dp: 1, steps: 1, resume: direct}
