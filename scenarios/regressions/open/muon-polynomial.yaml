description: Transformers' polynomial schedule drives Muon.
optimizer: [{params: matrices, type: muon, lr: 0.02}, {type: adamw, lr: 1e-3}]
scheduler: {type: "transformers:get_polynomial_decay_schedule_with_warmup", num_warmup_steps: 0, num_training_steps: 8}
phases: {zero: 2, dp: 1, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: DeepSpeed's Muon has no default rate, which the polynomial schedule reads.
  versions: ">=0.19.2"
  error: "KeyError: 'lr'"
  inside: get_polynomial_decay_schedule_with_warmup
  unless: optimizer-defaults
