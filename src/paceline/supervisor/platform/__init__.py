"""Adapts the supervisor to where it runs: as a local process, or in a pod."""
