"""Plain PyTorch, in one process or under DDP."""
