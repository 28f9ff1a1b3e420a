"""Reads the kinds of et-operator."""
