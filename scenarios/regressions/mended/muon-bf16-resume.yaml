description: Muon in bf16 steps after a resume.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: bf16
deepspeed: {zero_optimization: {reduce_scatter: false}}
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 1, steps: 1, resume: native}
fixes: none
expect:
  reason: Muon's bf16 momentum is loaded as fp32, and the next step fails.
  versions: ">=0.19.2,<=0.19.6"
  error: "expected dtype float for `end`"
  link: https://github.com/deepspeedai/DeepSpeed/pull/8433
marks: [nightly]
