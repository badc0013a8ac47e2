description: Under ZeRO, an attribute of a state's tensor comes back.
optimizer: {type: "scaled_state:ScaledSum"}
getters: false  # before 0.20.3, the defect of getter-after-load strikes at the same load
phases:
  - {zero: 2, dp: 1, steps: 2}
  - {zero: 2, dp: 1, steps: 1, resume: native}
matrix: {fixes: [none, all]}
expect:
  reason: ZeRO detaches every tensor that it saves, which silently drops the attributes that an optimizer keeps on its state.
  versions: ">=0.20.4"
  check: restore
  state: total.attributes
  unless: state-attributes
