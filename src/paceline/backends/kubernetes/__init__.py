"""Replicas as pods, and state in the objects of a cluster."""
