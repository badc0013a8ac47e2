description: In bf16 without ZeRO, the optimizer's state is saved and loaded.
optimizer: {type: sgd, lr: 1e-2, momentum: 0.9}
precision: bf16
phases:
  - {zero: 0, dp: 1, steps: 1}
  - {zero: 0, dp: 1, steps: 1, resume: native}
fixes: none
expect:
  reason: In bf16 at ZeRO-0, a resume loses the optimizer's state.
  versions: "==0.18.2"
  check: restore
  state: momentum_buffer
marks: [nightly]
