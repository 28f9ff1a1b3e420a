"""Manages the warm parents, from which ranks start with their libraries already imported."""
