description: A weight that is frozen during the load, and thawed after it, keeps its moments.
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 1, steps: 2}
  - {engine: fsdp2, dp: 1, steps: 1}
setup: script_habits:thaws_after_the_load
fixes: none
expect:
  reason: The load silently drops the optimizer's state of a parameter that is frozen at that moment.
  package: torch
  versions: ">=2.11"
  check: restore
  state: exp_avg
