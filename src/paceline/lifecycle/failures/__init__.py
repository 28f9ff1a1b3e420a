"""Finds the cause of a failure, and decides whether and where the job runs again."""
