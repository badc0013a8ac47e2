description: ZeRO-3's bf16 momentum takes the type of the master weights at ZeRO-0, whatever steps the other groups.
model: {type: tensors, shapes: [[2, 2, 2], [2, 1]]}
optimizer:
  - {params: tensors.1.weight, type: adamw, lr: 1e-3}
  - {params: tensors.0.weight, type: muon, lr: 1e-3}
precision: bf16
phases:
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 0, dp: 1, steps: 1}
