description: In bf16 at ZeRO-0, a run that loads no optimizer state trains on from the loaded weights.
optimizer: {type: sgd, lr: 1e-2}
precision: bf16
phases:
  - {zero: 0, dp: 1, steps: 1}
  - {zero: 0, dp: 1, steps: 1, resume: native, load: {optimizer_states: false}}
matrix: {fixes: [none, all]}
expect:
  reason: In half precision at ZeRO-0, a load without the optimizer leaves the master weights as they were built, and the first step undoes it.
  versions: ">=0.18.2"
  check: restore
  state: fp32
  unless: zero0-master-weights
