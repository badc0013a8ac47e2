description: A pipeline whose first and last stages share a layer changes its stages, and moves to and from no pipeline.
marks: [nightly]
model: {type: transformer, hidden: 16, heads: 2, vocab: 23, tied: true}
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 0, num_training_steps: 8}
phases: [{zero: 1, dp: 2, pp: 2}, {zero: 0, dp: 1}]
matrix:
  phases:
    - [{zero: 1, dp: 2, pp: 2, steps: 2}, {zero: 0, dp: 1, steps: 2}]
    - [{zero: 0, dp: 1, pp: 2, steps: 2}, {zero: 1, dp: 1, pp: 3, steps: 2}]
    - [{zero: 3, dp: 1, steps: 2}, {zero: 1, dp: 2, pp: 2, steps: 2}]
  phases.1.resume: [universal, direct]
  optimizer:
    - [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - {type: nadam, lr: 1e-2}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
