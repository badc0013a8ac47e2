description: Encoders, seq2seq, classifiers and image models change stage and DP, in every precision.
marks: [nightly]
model: {}
optimizer:
  - {params: matrices, type: adamw, lr: 1e-3, weight_decay: 0.1}
  - {type: adamw, lr: 1e-3, weight_decay: 0}
clip: 0.05
phases: [{zero: 3, dp: 2, steps: 2}, {zero: 1, dp: 1, accumulate: 3, steps: 1}]
matrix:
  precision: [fp32, bf16, fp16]
  model:
    - type: hf
      task: masked-lm
      config: {model_type: bert, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 2, vocab_size: 47}
    - type: hf
      task: seq2seq
      config: {model_type: t5, d_model: 16, d_ff: 24, d_kv: 8, num_layers: 1, num_heads: 2, vocab_size: 47}
    - type: hf
      task: classification
      config: {model_type: distilbert, dim: 16, hidden_dim: 24, n_layers: 1, n_heads: 2, vocab_size: 47, num_labels: 3}
    - type: hf
      task: image-classification
      config: {model_type: vit, hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, num_attention_heads: 2, image_size: 8, patch_size: 4}
    - type: hf
      task: image-classification
      config: {model_type: resnet, embedding_size: 4, hidden_sizes: [4, 8], depths: [1, 1], layer_type: basic, image_size: 16}
