"""Reads the kinds of Kubeflow Trainer: a TrainJob, and the runtime that it overrides."""
