"""What the fixes to Accelerate's `save_state` and `load_state` are made of. They need no DeepSpeed."""
