"""Reads the tasks of Flyte's Kubeflow plugins."""
