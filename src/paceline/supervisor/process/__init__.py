"""Starts, finds, signals and reaps the processes of a replica."""
