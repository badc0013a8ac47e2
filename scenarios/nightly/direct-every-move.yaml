description: With no conversion, Muon and AdamW move between each pair of ZeRO stages, to more ranks and to fewer.
marks: [nightly]
model: {type: tensors, shapes: [[5, 7], [1], [4, 3], [9], [6, 2]], frozen: [tensors.2.weight], tied: true, buffers: true}
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
scheduler: {type: WarmupLR, warmup_min_lr: 1e-4, warmup_max_lr: [0.02, 1e-3], warmup_num_steps: 5}
clip: 0.05
phases:
  - {zero: 0, dp: 2, steps: 2}
  - {zero: 0, dp: 3, steps: 2, resume: direct}
matrix:
  phases.0.zero: [0, 1, 2, 3]
  phases.1.zero: [0, 1, 2, 3]
  phases.1.dp: [1, 3]
  precision: [fp32, bf16]
