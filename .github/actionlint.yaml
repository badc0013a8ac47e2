self-hosted-runner:
  labels: [multi-gpu]
