description: Every other optimizer that DTensors allow goes from ZeRO-0 to FSDP2, to DDP and back, in bf16.
marks: [nightly]
optimizer: []
precision: bf16
phases:
  - {zero: 0, dp: 1, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 2}
  - {engine: ddp, dp: 1, steps: 1}
  - {zero: 0, dp: 1, steps: 1}
matrix:
  optimizer:
    - {type: adam, amsgrad: true, weight_decay: 0.1}
    - {type: sgd, lr: 1e-2, momentum: 0.9}
    - {type: adagrad, lr_decay: 0.1}
    - {type: adadelta}
    - {type: adamax}
    - {type: asgd, t0: 1}
    - {type: radam}
    - {type: rmsprop, momentum: 0.5, centered: true}
    - {type: lion}
    - {type: lamb}
    - [{params: matrices, type: muon}, {params: "norms.*", type: sgd, lr: 0.1}, {type: adagrad}]
