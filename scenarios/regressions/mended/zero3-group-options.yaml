description: Each group keeps its own learning rate through a universal resume at ZeRO-3.
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
phases:
  - {zero: 3, dp: 1, steps: 2}
  - {zero: 3, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO-3's universal loader gives every group the first one's options.
  versions: ">=0.18.2,<=0.20.3"
  check: restore
  state: lr
  unless: universal
