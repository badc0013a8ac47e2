"""Phases, then checks, then a result.

`checks`, `preflight` and the modules that only they use run in workers. Importing the others does not import torch.
"""
