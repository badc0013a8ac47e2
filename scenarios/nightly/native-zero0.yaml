description: Without ZeRO, DeepSpeed's compiled Adam has a wrapper of its own in half precision.
marks: [nightly]
kernels: native
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
clip: 0.05
phases:
  - {zero: 0, dp: 2}
  - {zero: 2, dp: 2}
  - {zero: 0, dp: 3}
matrix:
  precision: [fp32, bf16, fp16]
