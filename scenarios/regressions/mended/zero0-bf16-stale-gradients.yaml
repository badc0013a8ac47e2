description: In bf16 without ZeRO, each step starts from empty gradients.
optimizer: {type: sgd, lr: 1e-2, momentum: 0.9}
precision: bf16
phases:
  - {zero: 0, dp: 1, steps: 2}
fixes: none
expect:
  reason: In bf16 at ZeRO-0, gradients are never cleared between steps.
  versions: "==0.18.2"
  check: reference
  state: gradient
  link: https://github.com/deepspeedai/DeepSpeed/pull/7839
marks: [nightly]
