description: DDP saves the BatchNorm statistics of rank 0, which are the ones that it gives every rank.
model: {type: custom, build: "script_habits:model_with_batch_norm", batch: "script_habits:batch"}
optimizer: {type: adamw, lr: 1e-2}
phases:
  - {engine: ddp, dp: 2, steps: 2}
  - {engine: ddp, dp: 2, steps: 1}
setup: script_habits:saves_with_the_default_planner
fixes: none
expect:
  reason: dcp.save takes each buffer from whichever rank has least to write, so BatchNorm resumes with a mix of the ranks' statistics.
  package: torch
  versions: ">=2.11"
  check: convert
  state: buffer
