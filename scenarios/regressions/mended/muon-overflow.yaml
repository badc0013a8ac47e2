description: A step that fp16 skips leaves Muon's momentum alone.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
precision: fp16
overflow: 1
deepspeed: {zero_optimization: {reduce_scatter: false}}
phases:
  - {zero: 2, dp: 1, steps: 1}  # an applied step would meet the defect of muon-scaled-momentum
fixes: none
expect:
  reason: One fp16 overflow leaves NaN in Muon's momentum for good.
  versions: ">=0.18.2,<=0.19.6"
  check: reference
  state: momentum_buffer
  link: https://github.com/deepspeedai/DeepSpeed/pull/8435
marks: [nightly]
