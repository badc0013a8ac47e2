description: A pipeline changes its stages, its DP and its ZeRO stage, and moves to and from no pipeline.
marks: [nightly]
model: {type: mlp, sizes: [13, 24, 17, 9, 5], frozen: [layers.1.bias]}
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 0, num_training_steps: 8}
clip: 0.05
phases: [{zero: 0, dp: 1, pp: 2}, {zero: 1, dp: 1, pp: 3}]
matrix:
  phases:
    - [{zero: 0, dp: 1, pp: 2, steps: 2}, {zero: 1, dp: 1, pp: 3, steps: 2}]
    - [{zero: 1, dp: 2, pp: 2, steps: 2}, {zero: 0, dp: 1, pp: 2, steps: 2}]
    - [{zero: 1, dp: 1, pp: 3, steps: 2}, {zero: 3, dp: 2, steps: 2}]
    - [{zero: 2, dp: 2, steps: 2}, {zero: 0, dp: 1, pp: 2, steps: 2}]
  phases.1.resume: [universal, direct]
  optimizer:
    - [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - {type: nadam, lr: 1e-2}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
