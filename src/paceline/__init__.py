"""Paceline runs distributed training jobs and keeps them training.

The public surface is the command line and the manifest. Every module here is internal.
"""

__version__ = "0.1.0"
