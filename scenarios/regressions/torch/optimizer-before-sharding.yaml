description: An optimizer that was built before fully_shard trains the model.
optimizer: {type: adamw, lr: 1e-2}
phases: {engine: fsdp2, dp: 1, steps: 1}
setup: script_habits:builds_the_optimizer_first
fixes: none
expect:
  reason: An optimizer that is built before fully_shard holds parameters that were replaced, so no weight ever moves.
  package: torch
  versions: ">=2.11"
  check: reference
  state: gradient
