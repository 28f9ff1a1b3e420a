"""Computes a job's progress, history, findings and shard queues. Pure.

The controller's recorders call these modules and store the results. `decide` does not call them.
"""
