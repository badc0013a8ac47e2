description: Muon trains a convolution's filter.
marks: [nightly]
fixes: none
model: {type: tensors, shapes: [[3, 2, 2, 2]]}
optimizer: {type: muon, lr: 0.02}
phases:
  - {zero: 2, dp: 1, steps: 1}
expect:
  reason: Muon flattens a filter and does not give the update its shape back.
  versions: "==0.19.9"
  error: must match the size
  inside: muon_update
