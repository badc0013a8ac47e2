description: The only group that would have state has had no gradient, so the optimizer is saved without any.
model: {type: tensors, shapes: [[3, 2], [2]], unused: [tensors.1.weight]}
optimizer:
  - {params: tensors.0.weight, type: sgd, lr: 0.1}
  - {type: adamw, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 2, steps: 1}
  - {engine: ddp, dp: 1, steps: 1}
  - {zero: 0, dp: 1, steps: 1}
marks: [nightly]
