description: DeepSpeed's compiled Adam and its half-precision Newton-Schulz. Each op is compiled once.
marks: [nightly]
kernels: native
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
phases:
  - {zero: 2, dp: 2}
  - {zero: 3, dp: 3}
matrix:
  precision: [fp32, bf16]
  optimizer:
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
    - [{params: matrices, type: muon, lr: 0.02, ns_method: standard}, {type: adamw, lr: 1e-3}]
    - {type: adamw, lr: 1e-3}
  deepspeed:
    - {}
    - {zero_optimization: {offload_optimizer: {device: cpu}}}
