description: Muon and AdamW pass through every ZeRO stage, and each resumed run is saved and converted again.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
phases:
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 2, dp: 3, steps: 2}
  - {zero: 3, dp: 2, steps: 2}
  - {zero: 1, dp: 2, accumulate: 2, steps: 2}
  - {zero: 0, dp: 1, steps: 2}
matrix:
  precision: [fp32, bf16]
