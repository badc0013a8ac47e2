description: A ZeRO-1 pipeline steps though its last stage has no parameter of the first group.
model: {type: mlp, sizes: [5, 6, 3]}
optimizer:
  - {params: "layers.0.*", type: adamw, lr: 1e-3}
  - {type: adamw, lr: 1e-2}
clip: 0.05
timeout: 20
phases:
  - {zero: 1, dp: 1, pp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: At ZeRO-1, a pipeline hangs when some stage has no parameter of some optimizer group.
  versions: ">=0.19.9"
  error: "step 1: no end after 20 s"
  inside: scaled_global_norm
  unless: pipeline-groups
# Not tried on older releases: each hang costs the whole timeout.
marks: [since_0_19_9]
