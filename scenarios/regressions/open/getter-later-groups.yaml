description: A script logs Adam's moments, and has two groups, as every mixture of experts has.
optimizer: [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3}]
setup: logs_moments:after_each_step
phases: [{zero: 2, dp: 1, steps: 1}]
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO-1/2 links the parameters to their states when only the first group has stepped, so safe_get_full_optimizer_state raises for the others.
  versions: ">=0.18.2"
  error: exp_avg not found in optimizer state fragment
  unless: getter-groups
