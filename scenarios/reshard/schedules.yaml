description: One of Transformers' schedules goes on at another layout, under each front end.
optimizer:
  - {params: matrices, type: adamw, lr: 1e-2}
  - {type: adamw, lr: 1e-3}
scheduler: {type: "transformers:get_scheduler", name: linear, num_warmup_steps: 1, num_training_steps: 8}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 3, dp: 1, accumulate: 2, steps: 2}
matrix:
  frontend: [deepspeed, accelerate, trainer]
