"""Captures the output of a replica's processes, logs it, and finds the errors in it."""
