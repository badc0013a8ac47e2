description: Two Muon groups keep their own learning rates.
optimizer:
  - {params: layers.0.weight, type: muon, lr: 0.02}
  - {params: matrices, type: muon, lr: 0.005}
  - {type: adamw, lr: 1e-3}
deepspeed: {zero_optimization: {reduce_scatter: false}}
phases:
  - {zero: 2, dp: 1, steps: 1}
fixes: none
expect:
  reason: Muon from a config discards the script's groups and their options.
  versions: ">=0.19.2,<=0.19.6"
  check: reference
  state: group
  link: https://github.com/deepspeedai/DeepSpeed/pull/8440
# In 0.18.2, Muon from a config takes no groups at all.
marks: [nightly, since_0_19_2]
