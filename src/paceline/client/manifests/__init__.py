"""Reads manifests from files or from Python, changes them as flags ask, and submits them."""
