description: A parameter that every TP rank holds whole keeps its shape in conversion.
model: {type: transformer, hidden: 16, layers: 1}
optimizer: {type: adamw, lr: 1e-2}
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 1, steps: 1, tp: 2}
  - {zero: 2, dp: 1, steps: 1, tp: 2}
fixes: none
expect:
  reason: Conversion joins the TP ranks' copies of a replicated parameter end to end.
  versions: ">=0.19.2,<=0.19.3"
  check: convert
  state: fp32
# The harness runs TP from 0.19.2 on.
marks: [nightly, since_0_19_2]
