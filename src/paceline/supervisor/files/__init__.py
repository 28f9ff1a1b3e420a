"""Maintains the files that a replica's processes and `paceline exec` use."""
