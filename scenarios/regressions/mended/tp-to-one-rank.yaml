description: A universal checkpoint from two TP ranks loads on one.
model: {type: transformer, hidden: 16, layers: 1}
optimizer: {type: adamw, lr: 1e-2}
getters: false  # they have defects of their own up to 0.19.9
phases:
  - {zero: 2, dp: 1, steps: 1, tp: 2}
  - {zero: 2, dp: 1, steps: 1}
fixes: none
expect:
  reason: A universal load at a lower TP degree takes the model files for Megatron's.
  versions: "==0.19.6"
  error: "attention.dense.weight is not found"
  link: https://github.com/deepspeedai/DeepSpeed/pull/8474
# In 0.19.2, convert-tp-replicas comes first.
marks: [nightly, since_0_19_6]
