description: Gradients are right at the step where fp16's loss scale doubles.
optimizer: {type: adamw, lr: 1e-2}
precision: fp16
deepspeed: {fp16: {loss_scale_window: 1}}
phases:
  - {zero: 2, dp: 1, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: Gradients are halved at the step where fp16's loss scale doubles.
  versions: ">=0.18.2"
  check: reference
  state: gradient_scale
  unless: loss-scale-growth
