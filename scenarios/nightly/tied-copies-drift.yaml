description: Under the compiled CPU Adam, a tied layer's moments are the same on both stages of a pipeline.
marks: [nightly]
# The matrices must not add up to a multiple of 8 elements, or a CPU with AVX2 rounds them all alike.
model: {type: transformer, hidden: 6, layers: 1, heads: 2, vocab: 13, tied: true}
optimizer: [{params: matrices, type: adamw, lr: 0.01}, {type: adamw, lr: 0.02}]
kernels: native
deepspeed: {zero_optimization: {offload_optimizer: {device: cpu}}}
phases: [{zero: 1, dp: 1, pp: 2, steps: 5}]
expect:
  reason: The compiled CPU Adam rounds an element by its place in the partition, which differs between the stages.
  check: reference
