"""Runs as each Python process of a job starts. `sitecustomize.py` is the entry.

The supervisor copies these files into a directory on the job's PYTHONPATH. So they import only
one another, and their names must not hide a module of the user.
"""
