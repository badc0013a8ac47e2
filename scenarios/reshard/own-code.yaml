description: A user's own model, with BatchNorm, a shared buffer and extra state, and a user's own optimizer class.
model: {type: custom, build: "own_code:Classifier", batch: "own_code:batch"}
optimizer: {type: "own_code:Smoothed", lr: 0.05}
clip: 0.1
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 3, dp: 3, steps: 2}
  - {zero: 3, dp: 3, steps: 2, resume: native}
