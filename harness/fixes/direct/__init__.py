"""The parts of the `direct` fix, which need torch throughout."""
