description: Buffers come back from a universal checkpoint.
model: {type: tensors, shapes: [[6, 5], [7]], buffers: true}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 1, steps: 1}
fixes: none
expect:
  reason: A universal resume leaves buffers at their initial values.
  versions: ">=0.18.2,<=0.19.9"
  check: restore
  state: buffer
marks: [nightly]
