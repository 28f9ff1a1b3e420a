"""The program at the root of each replica. It starts, watches and stops the ranks.

It runs where nothing is installed, so it uses only the standard library and its own modules.
"""
