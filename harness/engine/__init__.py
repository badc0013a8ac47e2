"""Builds, steps, saves, loads and captures real DeepSpeed engines. Runs in rank processes."""
