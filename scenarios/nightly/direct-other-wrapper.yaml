description: In half precision at ZeRO-0, FusedAdam lays a group end to end and torch's Adam does not.
marks: [nightly]
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
kernels: native
phases:
  - {zero: 0, dp: 1, steps: 2, deepspeed: {optimizer: {params: {torch_adam: true}}}}
  - {zero: 0, dp: 1, steps: 1, resume: direct}
  - {zero: 0, dp: 1, steps: 1, resume: direct, deepspeed: {optimizer: {params: {torch_adam: true}}}}
