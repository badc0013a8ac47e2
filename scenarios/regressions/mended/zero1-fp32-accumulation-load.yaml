description: ZeRO-1 in bf16 with fp32 accumulation loads its own checkpoint.
marks: [nightly]
fixes: none
getters: false  # they have defects of their own up to 0.19.9
checks: restore
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 1, dp: 1, steps: 1}
  - {zero: 1, dp: 1, steps: 1, resume: native}
expect:
  reason: In bf16 with fp32 accumulation, ZeRO-1 is given the wrapper of ZeRO-0, which cannot load shards.
  versions: "==0.18.2"
  error: has no attribute 'dp_process_group'
