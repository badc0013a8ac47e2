description: Trainer runs its polynomial schedule on its own optimizer at ZeRO-2.
marks: [nightly]
optimizer: [{params: matrices, type: adamw, lr: 1e-2}, {type: adamw, lr: 1e-3}]
scheduler: {type: "transformers:get_polynomial_decay_schedule_with_warmup", num_warmup_steps: 0, num_training_steps: 8}
frontend: trainer
phases: {zero: 2, dp: 1, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: Transformers 5's Trainer hands its schedule ZeRO's wrapper, which lacks the defaults that the polynomial one reads.
  package: transformers
  versions: ">=5.0"
  error: has no attribute 'defaults'
  unless: optimizer-defaults
