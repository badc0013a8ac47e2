description: A group with no elements on some TP rank is refused by every rank, where DeepSpeed would crash or hang.
model: {type: transformer, hidden: 6, layers: 1, heads: 2, kv_heads: 1, vocab: 11}
optimizer:
  - {params: "*.q_proj.weight", type: adamw}
  - {type: adamw}
phases:
  - {zero: 2, dp: 1, tp: 2, steps: 1}
expect:
  error: group 0 has no elements on TP rank 1
  reason: ZeRO takes a group's dtype and its partitions from its parameters, and this rank has none.
matrix:
  phases.0.zero: [2, 3]
