description: MoE is converted at EP 1 and loaded at EP 2.
marks: [since_0_19_6]  # the converter of 0.19.2 fails on any checkpoint of MoE
model: {type: moe}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 2, dp: 2, ep: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The universal loader looks for an expert of MoE by its number on the rank, so every EP rank silently loads the first experts and the rest are lost.
  versions: ">=0.19.6"
  check: restore
  state: exp_avg
  unless: universal
