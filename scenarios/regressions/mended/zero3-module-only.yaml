description: ZeRO-3 starts from the weights of a checkpoint, and from nothing else in it.
marks: [nightly]
fixes: none
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 3, dp: 1, steps: 1, resume: native, load: {module_only: true}}
expect:
  reason: With load_module_only, ZeRO-3 reads only the model's file, which has placeholders for the weights, and loads none.
  versions: ">=0.18.2,<=0.19.6"
  check: restore
  state: fp32
