"""Kubeflow's kinds."""
