description: NAdam's product of momenta survives a load when the parameters are in bf16.
optimizer: {type: nadam, lr: 1e-2}
precision: bf16
checks: [restore]  # the reference needs fp32 weights
phases:
  - {engine: ddp, dp: 1, steps: 2}
  - {engine: ddp, dp: 1, steps: 1}
setup: script_habits:keeps_parameters_in_bf16
fixes: none
expect:
  reason: An optimizer's load casts fp32 scalars such as NAdam's mu_product to the type of bf16 parameters.
  package: torch
  versions: ">=2.11"
  check: restore
  state: mu_product
