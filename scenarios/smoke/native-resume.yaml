description: AdamW resumes from DeepSpeed's own checkpoint and goes on bit for bit.
optimizer: {type: adamw, lr: 1e-2}
clip: 0.05
phases:
  - {zero: 2, dp: 2, accumulate: 2}
  - {zero: 2, dp: 2, accumulate: 2, resume: native}
matrix:
  precision: [fp32, bf16]
