description: Muon and AdamW, clipped and warming up, move from ZeRO-2 on two ranks to ZeRO-3 on three.
model: {type: mlp, sizes: [13, 24, 17, 5]}
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
scheduler: {type: WarmupLR, warmup_max_lr: [0.02, 1e-3], warmup_num_steps: 5}
clip: 0.05
phases:
  - {zero: 2, dp: 2}
  - {zero: 3, dp: 3}
