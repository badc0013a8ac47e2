description: A run that resumes with another clip uses it.
optimizer: {type: adamw, lr: 1e-2}
clip: 0.05
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 2, dp: 1, steps: 1, resume: native, clip: 0.1}
matrix: {fixes: [none, all]}
expect:
  reason: A load replaces the config's clip with the saved one.
  versions: ">=0.18.2"
  check: restore
  state: clip_grad
  unless: changed-settings
