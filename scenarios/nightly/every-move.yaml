description: The 11 element-wise torch optimizers and Muon, in two groups, move from DP 2 to DP 3 between each pair of ZeRO stages.
marks: [nightly]
optimizer: []
phases:
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 0, dp: 3, steps: 2}
matrix:
  optimizer:
    - [{params: matrices, type: adam, lr: 1e-2, amsgrad: true}, {type: adam, lr: 1e-3}]
    - [{params: matrices, type: adamw, lr: 1e-2, weight_decay: 0.1}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - [{params: matrices, type: sgd, lr: 1e-2, momentum: 0.9}, {type: sgd, lr: 1e-3}]
    - [{params: matrices, type: adagrad, lr: 1e-2, lr_decay: 0.1}, {type: adagrad, lr: 1e-3}]
    - [{params: matrices, type: adadelta, lr: 1.0}, {type: adadelta, lr: 0.1, rho: 0.5}]
    - [{params: matrices, type: adamax, lr: 1e-2}, {type: adamax, lr: 1e-3}]
    - [{params: matrices, type: asgd, lr: 1e-2, t0: 1}, {type: asgd, lr: 1e-3}]
    - [{params: matrices, type: nadam, lr: 1e-2}, {type: nadam, lr: 1e-3}]
    - [{params: matrices, type: radam, lr: 1e-2}, {type: radam, lr: 1e-3}]
    - [{params: matrices, type: rmsprop, lr: 1e-2, momentum: 0.5, centered: true}, {type: rmsprop, lr: 1e-3}]
    - [{params: matrices, type: rprop, lr: 1e-2}, {type: rprop, lr: 1e-3}]
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
  phases.0.zero: [0, 1, 2, 3]
  phases.1.zero: [0, 1, 2, 3]
