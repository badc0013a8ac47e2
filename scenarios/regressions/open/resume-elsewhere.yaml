description: A checkpoint from two ranks loads on one, with no conversion.
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 1, steps: 1, resume: direct}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO's own checkpoint does not load on another number of ranks.
  versions: ">=0.18.2"
  error: Automatic adjustment
  unless: direct
