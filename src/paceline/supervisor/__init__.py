"""Starts, watches and stops the ranks, as the program at the root of each replica.

It runs where nothing is installed, so it uses only the standard library and `paceline.protocol`.
"""
