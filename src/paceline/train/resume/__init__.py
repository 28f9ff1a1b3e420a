"""Finds the saved state, checks that it belongs to this run, and restores the script's position."""
