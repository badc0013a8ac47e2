description: The momentum that a resume restored is the one that the next step uses.
optimizer:
  - {params: matrices, type: muon, lr: 0.02}
  - {type: adamw, lr: 1e-3}
# A bucket that holds every matrix keeps muon-zero3-small-bucket out of the way.
deepspeed: {zero_optimization: {reduce_bucket_size: 10000, save_muon_momentum_buffer_in_memory: true}}
phases:
  - {zero: 3, dp: 1, steps: 2}
  - {zero: 3, dp: 1, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: With Muon's momentum kept in memory, ZeRO-3 loads it and then steps from zeros.
  versions: ">=0.19.2"
  check: continue
  state: momentum_buffer
  unless: muon-momentum
# 0.18.2 has no Muon at ZeRO-3.
marks: [since_0_19_2]
