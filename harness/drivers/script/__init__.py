"""Watches a user's training script from inside its own processes, for `roundtrip verify`."""
