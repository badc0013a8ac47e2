description: From its second step ZeRO-3 prefetches, and a TP rank's empty shards are then gathered with other weights.
model: {type: transformer, hidden: 6, layers: 1, heads: 2, kv_heads: 1, vocab: 11}
optimizer: {type: adamw}
# The compiled CPU Adam cannot keep the replicas of uneven shards equal: see nightly/tp-replicas-drift.yaml.
deepspeed: {zero_optimization: {sub_group_size: 10}, optimizer: {params: {torch_adam: true}}}
clip: 0.05
phases:
  - {zero: 3, dp: 2, tp: 2, steps: 3}
