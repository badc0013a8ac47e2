description: A save before the first step leaves the run as it is.
optimizer: {type: adamw, lr: 1e-2}
phases: {engine: ddp, dp: 1, steps: 2}
setup: script_habits:saves_before_the_first_step
fixes: none
expect:
  reason: Before the first step, get_state_dict steps the live optimizer at a rate of 0, so every bias correction is a step ahead.
  package: torch
  versions: ">=2.11"
  check: reference
  state: step
