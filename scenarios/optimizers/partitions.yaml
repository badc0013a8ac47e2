description: ZeRO changes what these optimizers do. Their state still survives a restart at the same layout.
optimizer: {type: adafactor, lr: 0.01}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 2, resume: native}
matrix:
  optimizer.type: [adafactor, lamb, "unusual:Preconditioned", "unusual:Quantised"]
expect: {check: reference, reason: ZeRO hands the optimizer flat partitions}
