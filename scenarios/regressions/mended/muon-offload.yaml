description: Muon orthogonalises when the optimizer is offloaded.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
deepspeed: {zero_optimization: {reduce_scatter: false, offload_optimizer: {device: cpu}}}
phases:
  - {zero: 2, dp: 2, steps: 1}
fixes: none
expect:
  reason: With the optimizer offloaded, Muon trains as plain SGD.
  versions: ">=0.18.2,<=0.19.6"
  check: reference
  state: momentum_buffer
  link: https://github.com/deepspeedai/DeepSpeed/pull/8464
marks: [nightly]
