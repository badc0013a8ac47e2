description: With offload and fp32 accumulation at ZeRO-3, Muon's momentum is as precise before a resume as after it.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}, zero_optimization: {offload_optimizer: {device: cpu}}}
phases:
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 3, dp: 1, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: With offload and fp32 accumulation, ZeRO-3 rounds Muon's momentum to bf16 before a resume and not after it.
  versions: ">=0.19.9"
  check: continue
  state: momentum_buffer
  unless: muon-momentum
# Older releases have muon-offload, which hides it.
marks: [since_0_19_9]
