"""Starts and ends worker processes, with deadlines. The process that uses this needs no torch."""
