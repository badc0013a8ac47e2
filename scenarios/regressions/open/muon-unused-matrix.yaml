description: In bf16 with fp32 accumulation, a Muon group trains although one of its matrices is unused.
model: {type: tensors, shapes: [[3, 4], [5, 4]], unused: [tensors.0.weight]}
optimizer: {type: muon, lr: 0.02}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 2, dp: 1, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: With fp32 accumulation, ZeRO-2 gives an unused Muon matrix zeros of another dtype than the momentum's.
  versions: ">=0.19.9"
  error: expected dtype c10::BFloat16 for `end`
  inside: muon_update
  unless: muon-accumulation
# Older releases stop at muon-zero2-fp32-accumulation first.
marks: [since_0_19_9]
