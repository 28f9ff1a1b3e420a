"""Implements the warm parent, and the ranks that start from it. `boot.py` is the entry."""
