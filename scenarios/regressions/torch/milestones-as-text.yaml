description: DCP loads a MultiStepLR that it is given as a Stateful.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: MultiStepLR, milestones: [1, 4]}
phases:
  - {engine: ddp, dp: 1, steps: 2}
  - {engine: ddp, dp: 1, steps: 1}
  - {engine: ddp, dp: 1, steps: 1}
setup: script_habits:hands_dcp_the_scheduler
fixes: none
expect:
  reason: dcp.load adds each of MultiStepLR's milestones again as text, and the next save raises.
  package: torch
  versions: ">=2.11"
  check: restore
  state: milestones
  error: duplicated flatten key
