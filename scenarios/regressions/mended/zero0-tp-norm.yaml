description: In half precision without ZeRO, the norm that clips covers every TP shard.
model: {type: transformer, hidden: 16, layers: 1}
optimizer: {type: sgd, lr: 0.1}  # which the defect of zero0-dummy-step leaves alone
precision: bf16
clip: 0.05
phases:
  - {zero: 0, dp: 1, steps: 1, tp: 2}
matrix: {fixes: [none, all]}
expect:
  reason: In half precision at ZeRO-0, the norm that clips leaves out other TP ranks' shards.
  versions: ">=0.19.2,<=0.20.3"
  check: reference
  state: gradient_scale
  unless: zero0-tp-norm
# The harness runs TP from 0.19.2 on.
marks: [since_0_19_2]
