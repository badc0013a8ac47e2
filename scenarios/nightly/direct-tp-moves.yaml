description: With no conversion, a transformer moves into TP, between TP degrees and out again, with shards that are empty.
marks: [nightly]
model: {type: transformer, hidden: 18, layers: 1, heads: 6, kv_heads: 1, vocab: 13}
optimizer:
  - {params: "layers.*_proj.weight", type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
deepspeed: {optimizer: {params: {torch_adam: true}}}
clip: 0.05
phases:
  - {zero: 3, dp: 2, steps: 1}
  - {zero: 0, dp: 1, tp: 3, steps: 1, resume: direct}
  - {zero: 0, dp: 2, tp: 2, steps: 1, resume: direct}
  - {zero: 3, dp: 1, tp: 2, steps: 1, resume: direct}
  - {zero: 2, dp: 1, steps: 1, resume: direct}
matrix:
  phases.2.zero: [0, 1, 2, 3]
  model.kv_heads: [1, 3]
