"""The manifest and status models, and the reading of files."""
