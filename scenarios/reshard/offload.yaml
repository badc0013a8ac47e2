description: Optimizer state and parameters move on and off the CPU, and the model is built under zero.Init.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
phases:
  - {zero: 2, dp: 2, steps: 2, deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}}
  - zero: 3
    dp: 3
    steps: 2
    zero_init: true
    deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}, offload_param: {device: cpu}}}
  - {zero: 1, dp: 2, steps: 2}
matrix:
  precision: [bf16, fp16]
