"""Decides which jobs are admitted, within which quotas, and which jobs are preempted."""
