description: Under Accelerate, FSDP2 resumes a model with a parameter that has had no gradient.
marks: [nightly]
frontend: accelerate
model: {type: tensors, shapes: [[4, 3], [5]], unused: [tensors.1.weight]}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 1, steps: 2}
  - {engine: fsdp2, dp: 1, steps: 1}
fixes: none
expect:
  reason: The template of a load has state for a parameter that never had a gradient, and the save has none, so the load raises.
  package: torch
  versions: ">=2.11"
  error: Missing key in checkpoint state_dict
