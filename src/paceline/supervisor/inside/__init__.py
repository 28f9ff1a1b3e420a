"""Runs inside the job's own interpreter, which may be Python 3.9 and lack Paceline.

It imports only the standard library and, by relative name, itself.
`docs/guides/warm-restart.md` explains the mechanism as a whole.
"""
