description: Muon and AdamW go from DeepSpeed to FSDP2, on bit for bit, to DDP, and back to DeepSpeed.
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
scheduler: {type: MultiStepLR, milestones: [1, 3, 5]}
clip: 0.05
phases:
  - {zero: 2, dp: 2, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 1, resume: native}
  - {engine: ddp, dp: 2, accumulate: 2, steps: 1}
  - {zero: 3, dp: 2, steps: 2}
