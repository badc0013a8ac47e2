description: Under Accelerate, the first step after a resume with another accumulation has all its micro-batches.
optimizer: {type: adamw, lr: 1e-2}
frontend: accelerate
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 2, dp: 1, accumulate: 2, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: Accelerate restores its count of micro-batches, so with another accumulation the first step comes early.
  versions: ">=0.18.2"
  check: [continue, reference]
  state: gradient
  unless: accelerate-accumulation
