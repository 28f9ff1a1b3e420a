"""Reaches jobs on a cluster through the Kubernetes API alone, with the user's own rights."""
