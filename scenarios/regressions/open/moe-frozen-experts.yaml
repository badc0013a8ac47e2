description: MoE with frozen experts' weights resumes natively at ZeRO-2.
marks: [nightly]
model: {type: moe, frozen: ["*deepspeed_experts*bias"]}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, ep: 2, steps: 1}
  - {zero: 2, dp: 2, ep: 2, steps: 1, resume: native}
getters: false  # up to 0.19.9 they fail after any load
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO-2 saves the first rank's frozen weights by their local names, and a load silently gives every EP rank the first rank's frozen experts.
  versions: ">=0.19.6"
  check: restore
  state: frozen
  unless: direct
