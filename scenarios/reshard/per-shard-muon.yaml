description: A run that wants each TP shard orthogonalised alone says so, and is held to that.
model: {type: transformer, hidden: 16, layers: 1, heads: 4, kv_heads: 2, vocab: 13}
optimizer:
  - {params: "layers.*_proj.weight", type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
orthogonalize: per-shard
clip: 0.05
phases:
  - {zero: 2, dp: 1, tp: 2, steps: 2}
  - {zero: 1, dp: 2, steps: 2}
