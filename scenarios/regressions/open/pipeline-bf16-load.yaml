description: A pipeline in bf16 resumes natively at ZeRO-0.
marks: [nightly, since_0_19_2]  # 0.18.2 uses another optimizer class for this config
model: {type: mlp}
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
phases:
  - {zero: 0, dp: 1, pp: 2, steps: 1}
  - {zero: 0, dp: 1, pp: 2, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: At ZeRO-0 DeepSpeed hands a bf16 pipeline's optimizer one rank's state where it expects a list of all, so the run cannot resume.
  versions: ">=0.19.2"
  error: "loading: KeyError"
  inside: _load_legacy_checkpoint
  unless: direct
