description: Experts with replicas load their own checkpoint, at every stage that they run at.
marks: [nightly]
model: {type: moe}
optimizer: {type: adamw}
scheduler: {type: CosineAnnealingLR, T_max: 10}
clip: 0.05
phases:
  - {dp: 4, ep: 2, steps: 2, accumulate: 2}
  - {dp: 4, ep: 2, steps: 1, accumulate: 2, resume: native}
deepspeed: {zero_optimization: {stage: 0}}
matrix:
  deepspeed.zero_optimization.stage: [0, 1, 2]
  model:
    - {type: moe, top_k: 1}
    - {type: moe, experts: 6, top_k: 3, layers: 2}
  precision: [fp32, bf16]
