description: AdamW goes from ZeRO-3 on three ranks to ZeRO-2 on two, straight from the shards.
optimizer: {type: adamw, lr: 1e-2}
clip: 0.05
phases:
  - {zero: 3, dp: 3, steps: 2}
  - {zero: 2, dp: 2, steps: 2, resume: direct}
