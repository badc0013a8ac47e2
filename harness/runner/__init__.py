"""Phases, then checks, then a result.

`checks`, `continuation` and `preflight` run in workers, and only they import torch when they are imported.
"""
