"""Flyte's tasks for its Kubeflow plugins."""
