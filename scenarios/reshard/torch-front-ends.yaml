description: Under Accelerate and Trainer, a run goes from DeepSpeed to FSDP2 and back.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: "transformers:get_cosine_schedule_with_warmup", num_warmup_steps: 0, num_training_steps: 8}
clip: 0.05
phases:
  - {zero: 2, dp: 1, steps: 1}
  - {engine: fsdp2, dp: 2, steps: 1}
  - {zero: 1, dp: 1, steps: 1}
matrix: {frontend: [accelerate, trainer]}
expect:
  reason: As in regressions/mended/accelerate-fsdp2-load, Accelerate loads none of the optimizer's state.
  package: accelerate
  versions: "<=1.12"
  check: restore
  state: exp_avg
