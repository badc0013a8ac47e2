description: Each way of loading a part of a save, or an older one, within torch's engines and across to DeepSpeed.
marks: [nightly]
optimizer: {type: adamw, lr: 1e-2}
scheduler: {}
phases:
  - {zero: 2, dp: 2, steps: 2}
  - {engine: fsdp2, dp: 2, steps: 1, load: {optimizer_states: false}}
  - {engine: ddp, dp: 1, steps: 1, load: {scheduler_states: false}}
  - {zero: 1, dp: 2, steps: 1, load: {scheduler_states: false}}
  - {engine: ddp, dp: 1, steps: 1, load: {module_only: true}}
  - {zero: 1, dp: 1, steps: 1, load: {phase: 1}}
  - {engine: fsdp2, dp: 1, steps: 1, load: {phase: 0}}
  - {zero: 3, dp: 1, steps: 1, load: {phase: 0}}
matrix:
  scheduler: [{type: StepLR, step_size: 1, gamma: 0.9}, {type: WarmupLR, warmup_num_steps: 8, warmup_min_lr: 1e-4}]
