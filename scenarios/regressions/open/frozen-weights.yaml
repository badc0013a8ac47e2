description: Frozen weights come back from a universal checkpoint.
model: {type: mlp, frozen: ["layers.1.*"]}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  - reason: A universal resume leaves frozen weights at their initial values.
    versions: ">=0.18.2,<=0.19.6"
    check: [convert, restore]
    state: frozen
    unless: universal
  - reason: A universal resume leaves frozen weights at their initial values.
    versions: ">=0.19.9"
    check: restore
    state: frozen
    unless: universal
