description: A pipeline whose stages partition a tied layer differently is converted.
marks: [nightly]
# The first stage trains the tied layer alone, and so cuts it in two. The last has all of it on one rank.
model: {type: transformer, hidden: 8, heads: 2, layers: 3, vocab: 23, tied: true, frozen: ["layers.[01].*"]}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 1, dp: 2, pp: 2, steps: 1}
  - {zero: 1, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The stock converter keeps a tied layer's fragments by DP rank, and mixes those of stages that cut it at different places.
  versions: ">=0.18.2"
  error: "is invalid for input of size"
  inside: merge_tp_slices
  unless: universal
