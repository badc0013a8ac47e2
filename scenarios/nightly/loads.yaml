description: Each partial load, and an older save with another clip, across stages and with or without a conversion.
marks: [nightly]
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: ExponentialLR, gamma: 0.8}
precision: bf16
clip: 0.05
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 0, dp: 2, steps: 2, clip: 0.1}
matrix:
  phases.2.resume: [universal, direct]
  phases.2.load: [{optimizer_states: false}, {scheduler_states: false}, {module_only: true}, {phase: 0}]
