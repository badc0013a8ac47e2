description: Under Accelerate, FSDP2 shards a model that has no token embedding.
marks: [nightly]
frontend: accelerate
model:
  type: hf
  task: image-classification
  config: {model_type: resnet, embedding_size: 4, hidden_sizes: [4], depths: [1], image_size: 16}
optimizer: {type: adamw, lr: 1e-2}
phases: {engine: fsdp2, dp: 1, steps: 1}
fixes: none
expect:
  reason: Accelerate asks every Transformers model for its input embeddings before it shards it, and ResNet raises.
  package: accelerate
  versions: ">=1.16"
  error: not auto
  inside: get_input_embeddings
