description: Gradients are right in fp16 without ZeRO.
optimizer: {type: adamw, lr: 1e-2}
precision: fp16
phases:
  - {zero: 0, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: In fp16 at ZeRO-0 the loss is never scaled, but the gradients are divided by the scale.
  versions: ">=0.19.2"
  check: reference
  state: gradient_scale
  unless: zero0-loss-scale
# 0.18.2 scales the loss, and fails by zero0-dummy-step alone.
marks: [since_0_19_2]
