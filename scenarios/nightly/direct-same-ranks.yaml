description: On the same ranks, a setting that moves the elements about is a change of layout too.
marks: [nightly]
model: {type: mlp, sizes: [7, 12, 12, 12, 5]}
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
clip: 0.05
precision: bf16
phases: []
matrix:
  phases:
    - [{zero: 2, dp: 2}, {zero: 2, dp: 2, resume: direct, deepspeed: {zero_optimization: {round_robin_gradients: true}}}]
    - [{zero: 3, dp: 2}, {zero: 3, dp: 2, resume: direct, deepspeed: {zero_optimization: {sub_group_size: 20}}}]
    - [{zero: 2, dp: 2, deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}}, {zero: 1, dp: 2, resume: direct}]
    - [{zero: 1, dp: 2}, {zero: 2, dp: 2, resume: direct}]
