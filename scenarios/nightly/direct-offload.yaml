description: With no conversion, state moves on and off the CPU and into zero.Init, and the loss scale follows.
marks: [nightly]
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
precision: fp16
phases:
  - {zero: 2, dp: 2, steps: 3}
  - {zero: 2, dp: 2, steps: 2, resume: direct, deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}}
  - zero: 3
    dp: 3
    steps: 2
    resume: direct
    zero_init: true
    deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}, offload_param: {device: cpu}}}
  - {zero: 0, dp: 2, steps: 2, resume: direct}
  - {zero: 1, dp: 2, steps: 2, resume: direct}
matrix:
  overflow: [[], [2, 5]]
