description: AdamW in two groups, NAdam and Muon move between each ordered pair of ZeRO-0 to 3, FSDP2, HSDP and DDP.
marks: [nightly]
optimizer: []
scheduler: {type: CosineAnnealingLR, T_max: 8}
clip: 0.05
phases: [{}, {}]
matrix:
  optimizer:
    - [{params: matrices, type: adamw, lr: 1e-2, weight_decay: 0.1}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - {type: nadam, lr: 1e-2}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
  phases.0:
    - {zero: 0, dp: 2, steps: 2}
    - {zero: 1, dp: 2, steps: 2}
    - {zero: 2, dp: 2, steps: 2}
    - {zero: 3, dp: 2, steps: 2}
    - {engine: fsdp2, dp: 2, steps: 2}
    - {engine: fsdp2, dp: 4, replicas: 2, steps: 2}
    - {engine: ddp, dp: 2, steps: 2}
  phases.1:
    - {zero: 0, dp: 3, steps: 2}
    - {zero: 1, dp: 3, steps: 2}
    - {zero: 2, dp: 3, steps: 2}
    - {zero: 3, dp: 3, steps: 2}
    - {engine: fsdp2, dp: 3, steps: 2}
    - {engine: fsdp2, dp: 4, replicas: 2, steps: 2}
    - {engine: ddp, dp: 3, steps: 2}
