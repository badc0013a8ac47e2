description: Frozen, tied, unused, one-element, scalar and empty parameters, a buffer, and ZeRO-3 sub-groups.
model:
  type: tensors
  shapes: [[5, 7], [1], [], [0], [4, 3], [9], [2, 3, 2], [6]]
  frozen: [tensors.4.weight]
  unused: [tensors.5.weight]
  tied: true
  buffers: true
optimizer:
  - {params: matrices, type: muon, lr: 0.02, weight_decay: 0.1}
  - {params: tensors.1.weight, type: nadam, lr: 1e-2}
  - {type: adamw, lr: 1e-2, weight_decay: 0.1}
clip: 0.05
phases:
  - {zero: 3, dp: 2, steps: 2, deepspeed: {zero_optimization: {sub_group_size: 4}}}
  - {zero: 2, dp: 3, steps: 2}
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 3, dp: 3, steps: 2, deepspeed: {zero_optimization: {sub_group_size: 2}}}
