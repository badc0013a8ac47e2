description: With a hysteresis of 2, one fp16 overflow without ZeRO leaves the loss scale alone.
optimizer: {type: sgd, lr: 1e-3}  # which the defect of zero0-dummy-step leaves as it is
precision: fp16
overflow: 1
deepspeed: {fp16: {hysteresis: 2}}
phases:
  - {zero: 0, dp: 1, steps: 1}  # an applied step would meet the defect of zero0-loss-scale
fixes: none
expect:
  reason: In fp16 at ZeRO-0, the first overflow halves the loss scale whatever `hysteresis` says.
  versions: ">=0.18.2,<=0.19.6"
  check: reference
  state: cur_scale
marks: [nightly]
