description: Under Accelerate, the first step after a resume with another accumulation has all its micro-batches.
optimizer: {type: adamw, lr: 1e-2}
frontend: accelerate
phases:
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 3, dp: 1, accumulate: 2, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: Accelerate restores its count of micro-batches, so with another accumulation the first step comes early.
  package: accelerate
  versions: ">=1.9"
  check: [continue, reference]
  state: gradient
  unless: accelerate-accumulation
