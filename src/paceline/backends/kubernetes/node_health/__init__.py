"""Finds out which nodes of a cluster can be reached."""
