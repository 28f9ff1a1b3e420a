"""Writes tables, objects and the output of ranks to a terminal or a pipe."""
