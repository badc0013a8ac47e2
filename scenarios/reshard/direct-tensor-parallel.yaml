description: Muon and AdamW move between TP degrees with no conversion, over shards that are uneven.
model: {type: transformer, hidden: 18, layers: 1, heads: 6, kv_heads: 3, vocab: 13}
optimizer:
  - {params: "layers.*_proj.weight", type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
# The compiled CPU Adam cannot keep the replicas of uneven shards equal: see nightly/tp-replicas-drift.yaml.
deepspeed: {optimizer: {params: {torch_adam: true}}}
clip: 0.05
phases:
  - {zero: 2, dp: 2, tp: 2, steps: 1}
  - {zero: 3, dp: 1, tp: 3, steps: 1, resume: direct}
  - {zero: 1, dp: 2, steps: 1, resume: direct}
