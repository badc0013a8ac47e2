description: Adagrad resumes at ZeRO-3.
optimizer: {type: adagrad, lr: 1e-2}
phases:
  - {zero: 3, dp: 1, steps: 2}
  - {zero: 3, dp: 1, steps: 1, resume: native}
fixes: none
expect:
  reason: ZeRO-3 cannot load its own checkpoint of Adagrad.
  versions: ">=0.18.2,<=0.19.9"
  error: "doesn't match the size of optimizer's group"
marks: [nightly]
