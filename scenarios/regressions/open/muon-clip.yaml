description: The clip acts on the raw gradients, before Muon orthogonalises them.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
deepspeed: {zero_optimization: {reduce_scatter: false}}
phases:
  - {zero: 2, dp: 2, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO clips Muon's orthogonalised update in place of the gradient.
  versions: ">=0.18.2"
  check: reference
  state: momentum_buffer
  unless: muon-clip
  link: https://github.com/deepspeedai/DeepSpeed/issues/8439
