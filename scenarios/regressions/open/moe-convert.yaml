description: MoE that was saved at EP 2 is converted.
marks: [nightly]
model: {type: moe}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, ep: 2, steps: 1}
  - {zero: 2, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The stock converter joins the experts of all EP ranks under their local names, and fails to reshape them.
  versions: ">=0.18.2"
  error: "is invalid for input of size"
  inside: merge_tp_slices
  unless: universal
