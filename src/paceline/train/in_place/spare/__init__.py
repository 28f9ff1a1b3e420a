"""Turns a spare that has run the set-up into the rank that it replaces."""
