"""Keeps what does not fit in a job's status: progress, history, findings, shards and code."""
