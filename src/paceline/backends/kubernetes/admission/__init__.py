"""Admission on a cluster: its nodes and queues, Kueue, and gang schedulers."""
