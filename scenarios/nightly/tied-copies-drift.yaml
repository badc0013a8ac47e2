description: Under the compiled CPU Adam, a tied layer's moments are the same on both stages of a pipeline.
marks: [nightly]
model: {type: transformer, hidden: 8, layers: 1, heads: 2, vocab: 11, tied: true}
optimizer: [{params: matrices, type: adamw, lr: 0.01}, {type: adamw, lr: 0.02}]
kernels: native
deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}
phases: [{zero: 1, dp: 1, pp: 2, steps: 5}]
expect:
  reason: The compiled CPU Adam rounds an element by its place in the partition, which differs between the stages.
  check: reference
