description: Under Accelerate, a prepared scheduler keeps its pace when the run moves from two ranks to three.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_cosine_schedule_with_warmup", num_warmup_steps: 2, num_training_steps: 12}
frontend: accelerate
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 2, steps: 4}
  - {zero: 2, dp: 3, steps: 2}
matrix: {fixes: [none, all]}
expect:
  reason: A scheduler that Accelerate prepares ticks once for each process, so another number of them changes the rate.
  package: accelerate
  versions: ">=1.9"
  check: [continue, reference]
  state: lr
  unless: accelerate-scheduler
