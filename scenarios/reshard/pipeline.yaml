description: A tied pipeline in bf16 goes to no pipeline through a conversion, and comes back from the shards.
model: {type: transformer, hidden: 16, heads: 2, vocab: 23, tied: true}
optimizer: [{params: matrices, type: adamw, lr: 1e-2}, {type: nadam, lr: 1e-3}]
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 0, num_training_steps: 8}
precision: bf16
phases:
  - {zero: 0, dp: 1, pp: 2, steps: 2}
  - {zero: 3, dp: 1, steps: 1}
  - {zero: 0, dp: 1, pp: 2, steps: 1, resume: direct}
