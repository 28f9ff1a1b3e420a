"""Finds the cause of a failure or a slowdown, from exits, output, stacks and step times. Pure."""
