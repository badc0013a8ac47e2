description: bf16 with gradients accumulated in fp32, which at ZeRO-1 is an optimizer class of its own.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
clip: 0.05
phases:
  - {zero: 1, dp: 2, accumulate: 2, steps: 2}
  - {zero: 2, dp: 3, accumulate: 2, steps: 2}
  - {zero: 3, dp: 2, accumulate: 2, steps: 2}
  - {zero: 1, dp: 2, steps: 2}
