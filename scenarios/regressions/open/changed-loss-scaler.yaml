description: A run that resumes with another window for its loss scale uses it.
optimizer: {type: adamw, lr: 1e-2}
precision: fp16
phases:
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 3, dp: 1, steps: 2, resume: native, deepspeed: {fp16: {loss_scale_window: 2}}}
matrix: {fixes: [none, all]}
expect:
  reason: A load replaces the config's settings of the loss scaler with the saved ones.
  versions: ">=0.18.2"
  check: restore
  state: scale_window
  unless: changed-settings
