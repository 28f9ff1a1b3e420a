"""Finds nodes and devices for replicas."""
