description: With one KV head, the second TP rank holds nothing of the attention, and is not asked for its state.
model: {type: transformer, hidden: 8, layers: 1, heads: 2, kv_heads: 1, vocab: 13}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 1, dp: 1, steps: 1}
  - {zero: 2, dp: 1, tp: 2, steps: 1, resume: direct}
