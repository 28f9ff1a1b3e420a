"""Reads the objects that a script registers: their states, tensors and generators."""
