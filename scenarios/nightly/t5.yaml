description: T5 keeps its attention's dropout rate as a number. It is switched off like any other.
marks: [nightly]
model: {type: custom, build: "t5_model:T5", batch: "t5_model:tokens"}
optimizer: {type: adamw, lr: 1e-3}
phases: [{zero: 2, dp: 2, steps: 2}, {zero: 3, dp: 1, steps: 2}]
