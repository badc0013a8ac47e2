description: A transformer moves from two TP ranks to two DP ranks.
model: {type: transformer, hidden: 16, layers: 1, heads: 4, kv_heads: 2}
optimizer:
  - {params: "layers.*_proj.weight", type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
phases:
  - {zero: 1, dp: 1, tp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 2}
