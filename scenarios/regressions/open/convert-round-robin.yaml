description: Each parameter keeps its own values when ZeRO has reordered its group.
optimizer: {type: adamw, lr: 1e-2}
deepspeed: {zero_optimization: {round_robin_gradients: true}}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: With round-robin gradients, conversion gives parameters each other's values.
  versions: ">=0.18.2"
  check: convert
  state: fp32
  unless: universal
