"""Keeps Secrets and credentials out of everything that a supervisor reports."""
