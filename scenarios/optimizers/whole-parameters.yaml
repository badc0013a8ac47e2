description: State that is not element-wise, where the engine keeps each parameter whole.
optimizer: {type: adafactor, lr: 0.01}
clip: 0.1
phases:
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 0, dp: 2, steps: 1, resume: native}
  - {zero: 0, dp: 1, steps: 1}
matrix:
  optimizer.type: [adafactor, lamb, "unusual:Preconditioned", "unusual:Quantised", "unusual:Boxed"]
