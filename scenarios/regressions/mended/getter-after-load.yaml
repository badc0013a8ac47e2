description: A script reads Adam's moments right after a load.
marks: [nightly]
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 2, dp: 1, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: A load at ZeRO-1/2 drops the links to the optimizer's state, so safe_get_full_optimizer_state raises until the next step.
  versions: ">=0.18.2,<=0.19.9"
  check: restore
  state: exp_avg
  unless: getter-links
