"""The commands' way to jobs on a cluster: the Kubernetes API alone, with the user's own rights."""
