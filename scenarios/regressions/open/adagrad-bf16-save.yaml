description: Adagrad is saved in bf16 with fp32 accumulation at ZeRO-1.
optimizer: {type: adagrad, lr: 1e-2}
precision: bf16
deepspeed: {data_types: {grad_accum_dtype: fp32}}
phases:
  - {zero: 1, dp: 1, steps: 1}
  - {zero: 1, dp: 1, steps: 1, resume: native}
marks: [since_0_19_2]  # 0.18.2 uses another optimizer class for this config
matrix: {fixes: [none, all]}
expect:
  reason: BF16_Optimizer leaves Adagrad's state on weights that it no longer holds, and saving looks them up.
  versions: ">=0.19.2"
  error: KeyError
  inside: [state_dict, _init_group]  # on torch 2.11 the first step already misses the state
  unless: adagrad-rebuild
