description: On stock code, a scheduler that Accelerate prepares loses nothing while the number of processes stays.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: CosineAnnealingLR, T_max: 20}
frontend: accelerate
fixes: none
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 2, resume: native}
