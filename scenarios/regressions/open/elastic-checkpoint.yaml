description: A checkpoint in the elastic format resumes.
optimizer: {type: adamw, lr: 1e-2}
deepspeed: {zero_optimization: {elastic_checkpoint: true}}
kernels: portable  # FusedAdam counts steps in its groups, which is what the elastic loader needs
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: An elastic checkpoint of a torch optimizer does not load.
  versions: ">=0.18.2"
  error: "loading: AssertionError"
  inside: _restore_step_from_elastic_checkpoint
  unless: elastic-checkpoint
