description: A group with fewer elements than there are ranks loads.
model: {type: mlp, sizes: [13, 24, 1]}
optimizer:
  - {params: layers.1.bias, type: adamw, lr: 1e-3}
  - {type: adamw, lr: 1e-2}
getters: false  # with two groups they have a defect of their own
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The universal loader fails on a rank whose share of a group is all padding.
  versions: ">=0.18.2,<=0.20.3"
  error: "loading: IndexError"
  inside: load_hp_checkpoint_state_from_checkpoint_dir
  unless: universal
