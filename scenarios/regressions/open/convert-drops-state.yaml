description: A state that plain Adam lacks survives conversion.
optimizer: {type: adamw, lr: 1e-2, amsgrad: true}
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: The converter leaves out AMSGrad's maximum without a word.
  versions: ">=0.18.2"
  check: convert
  state: max_exp_avg_sq
  error: "KeyError: 'max_exp_avg_sq'"
  unless: universal
