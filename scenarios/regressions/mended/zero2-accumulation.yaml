description: At ZeRO-2, every micro-batch counts toward the gradient.
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 2, steps: 1, accumulate: 2}
fixes: none
expect:
  reason: ZeRO-2 keeps only the last micro-batch's gradient.
  versions: "==0.18.2"
  check: reference
  state: gradient
  link: https://github.com/deepspeedai/DeepSpeed/issues/7718
marks: [nightly]
