description: The kernels that a GPU would run, Muon's halves and DeepSpeed's compiled Adam, go to FSDP2 and DDP and back.
marks: [nightly]
kernels: native
optimizer: []
clip: 0.05
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {engine: fsdp2, dp: 2, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 1}
  - {engine: ddp, dp: 1, steps: 1}
  - {zero: 3, dp: 2, steps: 2}
matrix:
  precision: [fp32, bf16]
  optimizer:
    - {type: adamw, lr: 1e-2, weight_decay: 0.1}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
    - [{params: matrices, type: muon, lr: 0.02, ns_method: standard}, {type: adamw, lr: 1e-3}]
