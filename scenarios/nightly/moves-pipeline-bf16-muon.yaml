description: A pipeline in bf16 moves with Muon, which DeepSpeed runs there only at ZeRO-1.
marks: [nightly]
model: {type: transformer, hidden: 16, heads: 2, vocab: 23, tied: true}
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
precision: bf16
phases: [{zero: 1, dp: 2, pp: 2}, {zero: 2, dp: 1}]
matrix:
  phases:
    - [{zero: 1, dp: 2, pp: 2, steps: 2}, {zero: 2, dp: 1, steps: 2}]
    - [{zero: 0, dp: 1, steps: 2}, {zero: 1, dp: 1, pp: 2, steps: 2}]
  phases.1.resume: [universal, direct]
