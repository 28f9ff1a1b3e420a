"""The chaos run for recovery in place: `python -m chaos --in-place`."""
