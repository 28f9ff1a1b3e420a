"""Defines what a supervisor and the rest of Paceline must agree on.

It holds the messages, the environment of a rank, and the parsers of launcher commands. It does no
I/O. It is part of the bundle that pods run, so it uses only the standard library.
"""
