description: Adagrad trains with two groups at ZeRO-2.
optimizer:
  - {params: matrices, type: adagrad, lr: 1e-2}
  - {type: adagrad, lr: 1e-3}
phases:
  - {zero: 2, dp: 1, steps: 1}
fixes: none
expect:
  reason: ZeRO-1/2 merge Adagrad's groups into one, and then look for the second.
  versions: ">=0.18.2,<=0.19.9"
  error: "step 1: IndexError"
  inside: get_flat_partition
marks: [nightly]
