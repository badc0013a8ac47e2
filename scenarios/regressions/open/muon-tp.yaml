description: Muon takes the same step at any TP degree.
model: {type: transformer, hidden: 16, layers: 1}
optimizer:
  - {params: "*_proj.weight", type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
phases:
  - {zero: 2, dp: 1, steps: 1, tp: 2}
matrix: {fixes: [none, all]}
expect:
  reason: Muon orthogonalises each TP shard alone.
  versions: ">=0.19.2"
  check: reference
  state: fp32
  unless: muon-tp
# The harness runs TP from 0.19.2 on.
marks: [since_0_19_2]
