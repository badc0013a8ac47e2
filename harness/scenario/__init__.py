"""Scenario files: their schema, YAML with line numbers, and the matrix. Nothing here imports torch."""
