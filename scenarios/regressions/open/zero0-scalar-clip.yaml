description: In fp32 without ZeRO, the clip accepts a parameter of no dimensions.
model: {type: tensors, shapes: [[6, 5], []]}
optimizer: {type: adamw, lr: 1e-2}
clip: 0.05
phases:
  - {zero: 0, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: In fp32 at ZeRO-0, clipping crashes on a parameter that has no dimensions.
  versions: ">=0.18.2"
  error: "doesn't match the broadcast shape [1]"
  unless: zero0-scalar-clip
