"""Admission and sizes. Pure."""
