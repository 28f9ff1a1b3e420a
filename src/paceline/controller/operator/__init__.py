"""The controller of a cluster."""
