description: In half precision without ZeRO, the norm that clips covers the experts.
model: {type: moe, experts: 2}
optimizer: {type: sgd, lr: 1e-2, momentum: 0.9}
precision: bf16
clip: 0.05
phases:
  - {zero: 0, dp: 2, ep: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: In half precision at ZeRO-0, the norm that clips leaves out the experts, unless the optimizer is FusedAdam.
  versions: ">=0.18.2"
  check: reference
  state: gradient_scale
  unless: zero0-expert-norm
