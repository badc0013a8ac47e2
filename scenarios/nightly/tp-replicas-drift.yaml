description: With uneven TP shards and an offloaded Adam, a replicated parameter is the same on each TP rank.
marks: [nightly]
model: {type: transformer, hidden: 6, layers: 1, heads: 2, kv_heads: 1, vocab: 13}
optimizer: {type: adamw, lr: 0.01}
kernels: native
deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}
phases: [{zero: 2, dp: 2, tp: 2, steps: 5}]
expect:
  reason: The compiled CPU Adam rounds an element by its place in the partition, which differs between TP ranks.
  check: reference
