"""Chooses the sizes of autoscaled jobs."""
