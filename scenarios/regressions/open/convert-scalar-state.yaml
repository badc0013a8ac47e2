description: A state that is one number for each partition survives conversion.
optimizer: {type: nadam, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The converter cuts padding off NAdam's scalar state as if it were a partition.
  versions: ">=0.18.2"
  error: "cannot be applied to a 0-dim tensor"
  unless: universal
