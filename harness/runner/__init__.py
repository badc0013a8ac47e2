"""Phases, then checks, then a result. `checks` and `preflight` run in workers; the rest needs no torch."""
