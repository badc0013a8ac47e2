description: Muon's momentum means the same before and after fp16's loss scale changes.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: fp16
overflow: 2
deepspeed: {fp16: {hysteresis: 1}, zero_optimization: {reduce_scatter: false}}
phases:
  - {zero: 2, dp: 1, steps: 3}
matrix: {fixes: [none, all]}
expect:
  reason: Muon's momentum keeps the loss scale in it, so a change of scale reweights its past.
  versions: ">=0.18.2"
  check: reference
  state: momentum_buffer
  unless: muon-clip
