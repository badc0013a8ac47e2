description: Under Accelerate, FSDP2 trains with Adagrad and saves it.
marks: [nightly]
frontend: accelerate
optimizer: {type: adagrad, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 1, steps: 2}
  - {engine: fsdp2, dp: 1, steps: 1}
fixes: none
expect:
  reason: Accelerate swaps an optimizer's parameters for their shards but not the state that Adagrad has made already, so it raises.
  package: accelerate
  versions: ">=1.9"
  error: KeyError
  inside: [save_fsdp_optimizer, _init_group]
