description: A pipeline that was saved in bf16 at ZeRO-0 is converted.
marks: [nightly, since_0_19_2]  # 0.18.2 uses another optimizer class for this config
model: {type: mlp}
optimizer: {type: adamw, lr: 1e-2}
precision: bf16
phases:
  - {zero: 0, dp: 1, pp: 2, steps: 1}
  - {zero: 1, dp: 1, pp: 2, steps: 1}
matrix: {fixes: [none, all]}
expect:
  reason: A bf16 pipeline is partitioned even at ZeRO-0, where its model files do not list the parameters that the stock converter needs.
  versions: ">=0.19.2"
  error: converting with the stock converter
  unless: universal
