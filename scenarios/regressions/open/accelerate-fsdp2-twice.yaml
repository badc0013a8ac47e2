description: Under Accelerate, FSDP2 shards BERT, whose input embedding lies inside one of its blocks.
marks: [nightly]
frontend: accelerate
model:
  type: hf
  task: masked-lm
  config: {model_type: bert, hidden_size: 8, intermediate_size: 12, num_hidden_layers: 1, num_attention_heads: 2, vocab_size: 23}
optimizer: {type: adamw, lr: 1e-2}
phases: {engine: fsdp2, dp: 1, steps: 1}
fixes: none
expect:
  reason: Accelerate shards the input embedding a second time if a block that it has sharded holds it, as in BERT, and that raises.
  package: accelerate
  versions: ">=1.16"
  error: value was None when it should not be
  inside: fsdp2_prepare_model
