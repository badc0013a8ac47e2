description: Buffers and extra state inside torch's checkpoint_wrapper survive a conversion.
model: {type: custom, build: "own_code:wrapped", batch: "own_code:batch"}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 0, dp: 1, steps: 1}
  - {zero: 2, dp: 2, steps: 1}
  - {zero: 3, dp: 1, steps: 1}
