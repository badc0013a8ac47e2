description: A slice of nightly/every-move, with one group for each optimizer.
model: {type: mlp, sizes: [13, 24, 17, 11, 9, 5]}
optimizer:
  - {params: layers.0.weight, type: sgd, lr: 1e-2}
  - {params: layers.0.bias, type: sgd, lr: 1e-2, momentum: 0.9}
  - {params: layers.1.weight, type: adagrad, lr: 1e-2, lr_decay: 0.1}
  - {params: layers.1.bias, type: adadelta, lr: 1.0}
  - {params: layers.2.weight, type: adam, lr: 1e-3, amsgrad: true}
  - {params: layers.2.bias, type: adamax, lr: 1e-3}
  - {params: layers.3.weight, type: nadam, lr: 1e-3}
  - {params: layers.3.bias, type: radam, lr: 1e-3}
  - {params: layers.4.weight, type: rmsprop, lr: 1e-3, momentum: 0.5, centered: true}
  - {params: layers.4.bias, type: rprop, lr: 1e-3}
  - {params: "norms.0.*", type: asgd, lr: 1e-2, t0: 1}
  - {type: adamw, lr: 1e-3}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 3, dp: 3, steps: 2}
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 1, dp: 2, steps: 2}
