description: Tied, frozen, unused and empty parameters, an empty shard and a buffer move among the engines in bf16.
model:
  type: tensors
  shapes: [[5, 3], [1], [0], [4, 2], [3], [2, 2, 3]]
  unused: [tensors.3.weight]
  frozen: [tensors.4.weight]
  tied: true
  buffers: true
optimizer: {type: nadam, lr: 1e-2}
precision: bf16
clip: 0.05
phases:
  - {engine: fsdp2, dp: 2, accumulate: 2, steps: 1}
  - {engine: ddp, dp: 1, steps: 1}
  - {zero: 0, dp: 1, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 1}
