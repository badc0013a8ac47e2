description: Under Accelerate, FSDP2 gets its optimizer's state back from a sharded checkpoint.
marks: [nightly]
frontend: accelerate
optimizer: {type: adamw, lr: 1e-2}
phases: [{engine: fsdp2, dp: 2, steps: 1}, {engine: fsdp2, dp: 2, steps: 1, resume: native}]
fixes: none
expect:
  reason: Under FSDP2, Accelerate asks a sharded checkpoint only for the states that the new optimizer has, so it silently loads none.
  package: accelerate
  versions: ">=1.9,<=1.12"
  check: restore
  state: exp_avg
