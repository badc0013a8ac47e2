description: A checkpoint converts though a group has none of Adam's states.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
deepspeed: {zero_optimization: {reduce_scatter: false}}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  - reason: The converter demands Adam's moments of every group, so Muon, SGD and Adagrad fail.
    versions: ">=0.18.2,<=0.20.3"
    error: "KeyError: 'exp_avg'"
    inside: extract_zero_shards
    unless: universal
    link: https://github.com/deepspeedai/DeepSpeed/issues/8608
  - reason: The converter demands Adam's moments of every group, so Muon, SGD and Adagrad fail.
    versions: ">=0.20.4"
    error: expected both Adam moments
    inside: extract_zero_shards
    unless: universal
    link: https://github.com/deepspeedai/DeepSpeed/issues/8608
