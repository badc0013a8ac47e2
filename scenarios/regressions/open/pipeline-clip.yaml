description: In fp32 without ZeRO, the norm that clips a pipeline covers every stage, and a tied layer once.
model: {type: transformer, hidden: 8, heads: 2, layers: 1, tied: true}
optimizer: {type: adamw, lr: 1e-2}
clip: 0.05
phases:
  - {zero: 0, dp: 1, pp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: In fp32 at ZeRO-0, a pipeline is clipped by the gradient norm of its first stage alone.
  versions: ">=0.18.2"
  check: reference
  state: gradient_scale
  unless: pipeline-clip
