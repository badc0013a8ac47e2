description: Each resume changes the loss scaler, from dynamic to static and back, and the config wins each time.
marks: [nightly]
optimizer: {type: adamw, lr: 1e-2}
precision: fp16
clip: 0.05
overflow: [2, 3]
phases:
  - {dp: 1, steps: 2}
  - {dp: 1, steps: 2, resume: native, deepspeed: {fp16: {loss_scale_window: 2, hysteresis: 1}}}
  - {dp: 1, steps: 1, resume: native, deepspeed: {fp16: {loss_scale: 32}}}
  - {dp: 1, steps: 1, resume: native, clip: 0, deepspeed: {fp16: {loss_scale: 64}}}
  - {dp: 1, steps: 1, resume: native}
matrix:
  deepspeed.zero_optimization.stage: [0, 2, 3]
