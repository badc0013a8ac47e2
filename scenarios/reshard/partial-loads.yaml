description: Each way of loading a part of a save, one after another, with a schedule that shows what was loaded.
optimizer: {type: adamw, lr: 1e-2}
scheduler: {type: ExponentialLR, gamma: 0.8}
precision: bf16
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {zero: 2, dp: 2, steps: 2, resume: native, load: {scheduler_states: false}}
  - {zero: 3, dp: 1, steps: 2, load: {optimizer_states: false}}
  - {zero: 1, dp: 2, steps: 2, load: {module_only: true}}
  - {zero: 1, dp: 2, steps: 1, resume: native}
