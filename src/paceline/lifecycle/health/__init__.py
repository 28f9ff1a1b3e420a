"""Decides whether a supervisor or a node is still alive, from the facts that a back end reports."""
