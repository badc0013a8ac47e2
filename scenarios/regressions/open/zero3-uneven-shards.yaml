description: ZeRO-3 steps though its TP ranks have different numbers of sub-groups.
model: {type: transformer, hidden: 24, layers: 1, heads: 6, kv_heads: 3}
optimizer: {type: adamw, lr: 1e-2}
deepspeed: {zero_optimization: {sub_group_size: 300}}
timeout: 25
phases:
  - {zero: 3, dp: 1, steps: 2, tp: 2}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO-3 hangs when uneven TP shards give the ranks different numbers of sub-groups.
  versions: ">=0.19.9"
  error: "step 1: no end after 25 s"
  inside: _get_norm_groups
  unless: uneven-shards
# Not tried on older releases: each hang costs the whole timeout.
marks: [since_0_19_9]
