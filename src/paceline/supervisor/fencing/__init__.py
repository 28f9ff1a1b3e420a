"""Pauses the ranks of a pod that is cut off, before the operator replaces the pod."""
