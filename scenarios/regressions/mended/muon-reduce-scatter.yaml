description: A matrix that two partitions share is orthogonalised from the whole reduced gradient.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
phases:
  - {zero: 2, dp: 2, steps: 1}
fixes: none
expect:
  reason: With reduce-scatter, Muon sees a partly reduced gradient for a matrix on a partition's edge.
  versions: ">=0.18.2,<=0.19.2"
  check: reference
  state: momentum_buffer
  link: https://github.com/deepspeedai/DeepSpeed/issues/7807
marks: [nightly]
