description: Muon orthogonalises without ZeRO.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
kernels: portable  # stock FusedAdam has a defect of its own at ZeRO-0: fused-adam-steps
phases:
  - {zero: 0, dp: 1, steps: 1}
fixes: none
expect:
  reason: At ZeRO-0, Muon trains as plain SGD.
  versions: ">=0.18.2,<=0.19.6"
  check: reference
  state: momentum_buffer
  link: https://github.com/deepspeedai/DeepSpeed/pull/8442
marks: [nightly]
