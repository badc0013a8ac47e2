description: Under Accelerate, FSDP2 shards T5, whose encoder and decoder share the embedding's weight.
marks: [nightly]
frontend: accelerate
model:
  type: hf
  task: seq2seq
  config: {model_type: t5, d_model: 8, d_ff: 12, d_kv: 4, num_layers: 1, num_heads: 2, vocab_size: 23}
optimizer: {type: adamw, lr: 1e-2}
phases: {engine: fsdp2, dp: 1, steps: 1}
fixes: none
expect:
  reason: Accelerate shards the input embedding apart from other modules that share its weight, as T5's stacks do, and the first pass raises.
  package: accelerate
  versions: ">=1.16"
  error: is shared with a parameter already managed by another FSDP group
