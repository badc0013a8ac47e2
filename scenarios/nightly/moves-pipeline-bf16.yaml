description: A tied pipeline in bf16, which is partitioned even at ZeRO-0, moves.
marks: [nightly]
model: {type: transformer, hidden: 16, heads: 2, vocab: 23, tied: true}
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
phases: [{zero: 0, dp: 2, pp: 2}, {zero: 2, dp: 1}]
matrix:
  phases:
    - [{zero: 0, dp: 2, pp: 2, steps: 2}, {zero: 2, dp: 1, steps: 2}]
    - [{zero: 1, dp: 1, pp: 3, steps: 2}, {zero: 0, dp: 2, pp: 2, steps: 2}]
    - [{zero: 0, dp: 1, steps: 2}, {zero: 1, dp: 1, pp: 2, steps: 2, deepspeed: {data_types: {grad_accum_dtype: fp32}}}]
  phases.1.resume: [universal, direct]
  optimizer: [{type: adamw, lr: 1e-2}, {type: nadam, lr: 1e-2}]
