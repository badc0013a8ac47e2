description: With one KV head, only the first TP rank has attention weights. The second still gets their group's options.
model: {type: transformer, hidden: 6, layers: 1, heads: 2, kv_heads: 1, vocab: 11}
optimizer:
  - {params: ["*.q_proj.weight", "*.k_proj.weight"], type: muon}
  - {type: adamw}
scheduler: {type: ExponentialLR, gamma: 0.5}
phases:
  - {zero: 0, dp: 1, tp: 2, steps: 1}
  - {zero: 0, dp: 1, tp: 2, steps: 1}
