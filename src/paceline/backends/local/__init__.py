"""Replicas as process trees on this machine, and state in SQLite."""
