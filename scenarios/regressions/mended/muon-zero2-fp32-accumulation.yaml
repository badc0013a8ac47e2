description: Muon trains in bf16 with fp32 accumulation at ZeRO-2.
marks: [nightly]
fixes: none
model: {type: tensors, shapes: [[3, 4], [5, 4]]}
optimizer: {type: muon, lr: 0.02}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 2, dp: 1, steps: 1}
expect:
  reason: With fp32 accumulation, ZeRO-2 gives bf16 gradients an fp32 momentum, and the first step fails.
  versions: ">=0.18.2,<=0.19.6"
  error: expected dtype float for `end`
  inside: muon_update
