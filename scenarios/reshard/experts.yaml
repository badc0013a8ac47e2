description: Experts leave their EP degree through a conversion, and come back to it from the engine's own files.
model: {type: moe}
optimizer: [{params: matrices, type: nadam, lr: 1e-2}, {type: adamw, lr: 1e-3}]
phases:
  - {zero: 0, dp: 2, ep: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1}
  - {zero: 2, dp: 2, ep: 2, steps: 1, resume: direct}
