"""Kubeflow Trainer: a TrainJob, laid over its runtime."""
