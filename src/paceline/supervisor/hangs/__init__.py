"""Detects ranks that make no progress, and reads their stack traces."""
