description: A checkpoint converts though one TP rank holds no KV head.
model: {type: transformer, hidden: 16, layers: 1, kv_heads: 1}
optimizer: {type: adamw, lr: 1e-2}
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 1, steps: 1, tp: 2}
  - {zero: 2, dp: 1, steps: 1, tp: 2}
matrix: {fixes: [none, all]}
expect:
  reason: The converter cannot merge a parameter with an empty TP shard.
  versions: ">=0.19.9"
  error: "'NoneType' object is not iterable"
  inside: merge_tp_slices
  unless: universal
# 0.19.2 cuts through a head, so the model cannot run there.
marks: [since_0_19_6]
