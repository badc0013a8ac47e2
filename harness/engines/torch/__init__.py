"""PyTorch's own engines: FSDP2 with HSDP and TP, DDP, and a plain process."""
