description: MoE that was saved at EP 2 is converted.
marks: [nightly, since_0_19_6]  # the converter of 0.19.2 fails on any checkpoint of MoE
model: {type: moe}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, ep: 2, steps: 1}
  - {zero: 2, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The stock converter joins the experts of all EP ranks under their local names, and fails to reshape them.
  versions: ">=0.19.6"
  error: "is invalid for input of size"
  inside: merge_tp_slices
  unless: universal
