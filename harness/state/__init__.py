"""Snapshots of training state, and their element-wise comparison. Needs torch alone."""
