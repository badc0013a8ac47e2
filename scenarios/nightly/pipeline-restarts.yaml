description: A pipeline loads its own checkpoint.
marks: [nightly]
model: mlp
optimizer: {type: nadam, lr: 1e-2}
scheduler: {type: CosineAnnealingLR, T_max: 10}
phases:
  - {dp: 2, pp: 2, steps: 2, accumulate: 3}
  - {dp: 2, pp: 2, steps: 1, accumulate: 3, resume: native}
deepspeed: {zero_optimization: {stage: 0}}
matrix:
  deepspeed.zero_optimization.stage: [0, 1]
  model:
    - {type: mlp, frozen: [layers.0.*]}
    - {type: transformer, hidden: 8, heads: 2, tied: true}
    - {type: transformer, hidden: 8, heads: 2, tied: true, frozen: [embed.weight]}
  precision: [fp32, bf16]
