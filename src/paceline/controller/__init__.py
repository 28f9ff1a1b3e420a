"""The process that decides: its loop, its endpoint for supervisors, and its API."""
