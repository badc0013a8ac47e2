description: With Muon in the config, two groups of experts step at their own rates.
marks: [since_0_19_9]  # before it, Muon ignores the options of every group
model: {type: moe, experts: 2}
optimizer:
  - {params: "*.up_proj.weight", type: muon, lr: 0.02}
  - {params: matrices, type: muon, lr: 0.002}
  - {type: adamw, lr: 1e-3}
phases:
  - {zero: 0, dp: 1, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: For Muon, DeepSpeed sorts the experts into groups a second time by a name that they all share, so all silently take the last group's options.
  versions: ">=0.19.9"
  check: reference
  state: fp32
  unless: muon-expert-groups
