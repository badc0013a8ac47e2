description: In bf16 with fp32 accumulation at ZeRO-1, DeepSpeed refuses Muon on a convolution's filters.
model: {type: tensors, shapes: [[3, 2, 2, 2]]}
optimizer: {type: muon}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 1, dp: 1, steps: 1}
expect:
  error: two-dimensional matrices only
  reason: BF16_Optimizer has a Muon of its own, for matrices only. Its refusal is clear and loses nothing.
