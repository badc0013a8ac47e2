description: A script loads into optimizer.state_dict(), in place of get_state_dict.
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {engine: fsdp2, dp: 1, steps: 2}
  - {engine: fsdp2, dp: 1, steps: 1}
setup: script_habits:loads_into_the_optimizers_own_dict
fixes: none
expect:
  reason: dcp.load reads only the keys that it is given, and a new optimizer's state_dict() has none, so no state is loaded.
  package: torch
  versions: ">=2.11"
  check: restore
  state: exp_avg
