"""The folders of torch.distributed.checkpoint, and the whole files that Accelerate saves in their place."""
