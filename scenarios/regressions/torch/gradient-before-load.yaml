description: A script that has warmed up with a backward pass loads its optimizer.
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 1, steps: 2}
  - {engine: fsdp2, dp: 1, steps: 1}
setup: script_habits:warms_up_before_the_load
fixes: none
expect:
  reason: If any gradient exists, get_state_dict gives a new optimizer no state, so the load silently reads no moment and no step.
  package: torch
  versions: ">=2.11"
  check: restore
  state: exp_avg
  link: https://github.com/pytorch/pytorch/issues/140898
