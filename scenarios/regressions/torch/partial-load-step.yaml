description: With allow_partial_load, a parameter that has had no gradient is still without state after the load.
model: {type: tensors, shapes: [[4, 3], [5]], unused: [tensors.1.weight]}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 1, steps: 2}
  - {engine: fsdp2, dp: 1, steps: 1}
setup: script_habits:allows_a_partial_load
fixes: none
expect:
  reason: With allow_partial_load, a parameter that the save has no state for is left with the template's step count of 1.
  package: torch
  versions: ">=2.11"
  check: restore
  state: step
