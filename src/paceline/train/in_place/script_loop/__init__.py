"""Reads the script's training loop, and takes its variables back to the top of a step."""
