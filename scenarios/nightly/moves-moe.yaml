description: DeepSpeed's MoE layer moves between EP degrees, DP sizes and stages.
marks: [nightly]
model: {type: moe, layers: 2}
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 0, num_training_steps: 8}
clip: 0.05
phases: [{zero: 2, dp: 2, ep: 2}, {zero: 2, dp: 2}]
matrix:
  phases:
    - [{zero: 2, dp: 2, ep: 2, steps: 2}, {zero: 2, dp: 2, steps: 2}]
    - [{zero: 1, dp: 2, steps: 2}, {zero: 0, dp: 2, ep: 2, steps: 2}]
    - [{zero: 0, dp: 2, ep: 2, steps: 2}, {zero: 2, dp: 3, steps: 2}]
    - [{zero: 1, dp: 4, ep: 2, steps: 2}, {zero: 0, dp: 1, steps: 2}]
    - [{zero: 0, dp: 1, steps: 2}, {zero: 1, dp: 4, ep: 4, steps: 2}]
  phases.1.resume: [universal, direct]
  optimizer:
    - [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3, weight_decay: 0}]
    - {type: nadam, lr: 1e-2}
    - [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
  precision: [fp32, bf16]
