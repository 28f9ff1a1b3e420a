"""Decides when to save, and collects the state of all ranks."""
