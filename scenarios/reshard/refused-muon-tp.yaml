description: In bf16 with fp32 accumulation at ZeRO-1, DeepSpeed refuses Muon under TP.
model: {type: transformer}
optimizer:
  - {params: matrices, type: muon}
  - {type: adamw}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 1, dp: 1, tp: 2, steps: 1}
expect:
  error: BF16 Muon currently requires
  reason: BF16_Optimizer has a Muon of its own, for data parallelism only. ZeRO-2 and 3 take the same config.
