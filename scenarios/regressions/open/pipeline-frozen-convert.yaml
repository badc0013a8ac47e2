description: A pipeline with a frozen layer is converted.
marks: [nightly]
model: {type: mlp, frozen: [layers.1.*]}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 1, dp: 1, pp: 2, steps: 1}
  - {zero: 1, dp: 1, pp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The stock converter leaves the files of a pipeline's layers behind, so a universal resume silently loses frozen weights.
  versions: ">=0.18.2"
  check: [convert, restore]
  state: frozen
  unless: universal
