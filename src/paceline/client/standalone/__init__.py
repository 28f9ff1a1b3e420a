"""Reaches jobs through the standalone controller on this machine."""
