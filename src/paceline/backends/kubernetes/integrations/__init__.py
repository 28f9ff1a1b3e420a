"""Runs the job kinds of other systems, such as PyTorchJob, through an owned PacelineJob."""
