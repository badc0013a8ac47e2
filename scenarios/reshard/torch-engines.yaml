description: FSDP2 and DDP load each other's DCP folders at any layout, and go on bit for bit at the same one.
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
scheduler: {type: MultiStepLR, milestones: [1, 3]}
clip: 0.05
phases:
  - {engine: fsdp2, dp: 2, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 1, resume: native}
  - {engine: ddp, dp: 2, accumulate: 2, steps: 1, resume: direct}
  - {engine: fsdp2, dp: 3, accumulate: 2, steps: 1, resume: direct}
