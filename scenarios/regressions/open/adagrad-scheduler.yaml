description: The script's scheduler drives Adagrad, before and after a resume.
optimizer: {type: adagrad, lr: 1e-2}
scheduler: {type: ExponentialLR, gamma: 0.8}
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 1, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO replaces the script's Adagrad, and the scheduler stays on the discarded one.
  versions: ">=0.18.2"
  check: [continue, reference]
  unless: adagrad-rebuild
