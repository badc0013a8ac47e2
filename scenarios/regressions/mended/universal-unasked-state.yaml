description: A universal load without the optimizer's state starts Adam afresh.
marks: [nightly]
fixes: none
getters: false  # they have defects of their own up to 0.19.9
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {zero: 2, dp: 1, steps: 1, load: {optimizer_states: false}}
expect:
  reason: The universal loader of ZeRO-1/2 ignores load_optimizer_states.
  versions: ">=0.18.2,<=0.19.6"
  check: restore
  state: exp_avg
