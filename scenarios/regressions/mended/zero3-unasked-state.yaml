description: A universal load without the optimizer's state starts ZeRO-3's Adam afresh.
marks: [nightly]
fixes: none
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 3, dp: 1, steps: 1, load: {optimizer_states: false}}
expect:
  reason: The universal loader of ZeRO-3 ignores load_optimizer_states.
  versions: ">=0.18.2,<=0.19.2"
  check: restore
  state: exp_avg
