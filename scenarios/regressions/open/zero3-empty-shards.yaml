description: ZeRO-3 trains though one TP rank holds no KV head.
model: {type: transformer, hidden: 16, layers: 1, kv_heads: 1}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 3, dp: 1, steps: 1, tp: 2}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO-3 fails an assertion on a layer whose TP shard is empty.
  versions: ">=0.19.6"
  error: "'status': 'NOT_AVAILABLE', 'numel': 0, 'ds_numel': 0"
  unless: empty-shards
# 0.19.2 refuses TP at ZeRO-3.
marks: [since_0_19_6]
