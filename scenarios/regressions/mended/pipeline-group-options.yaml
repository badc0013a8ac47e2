description: A model becomes a pipeline whose last stage has only the second group.
marks: [nightly]
model: {type: mlp}
optimizer:
  - {params: ["*.0.*", "layers.1.*"], type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-4}
getters: false  # with two groups they have a defect of their own
phases:
  - {zero: 1, dp: 1, steps: 1}
  - {zero: 1, dp: 1, pp: 2, steps: 1}
timeout: 60
matrix: {fixes: [none, all]}
expect:
  reason: A stage drops the groups that are empty on it, and the universal loader silently gives those that are left the options of the first groups.
  versions: ">=0.18.2,<=0.20.3"
  check: restore
  state: lr
  unless: universal
