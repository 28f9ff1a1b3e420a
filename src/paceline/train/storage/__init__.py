"""Stores snapshots in shared memory, and checkpoints on a disk.

`write_out` runs without PyTorch, so this file must import nothing.
"""
