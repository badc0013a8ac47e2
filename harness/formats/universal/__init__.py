"""DeepSpeed's universal format, which docs/reference/checkpoints.md describes."""
