"""The rules for replicas that are Kubernetes pods. `backends.kubernetes.replicas` carries them out.

A pod is *unwrapped* if its container has no command, so that it runs without a supervisor. A pod is
*fenced* when the operator has replaced it: it is labelled, deleted, and refused a new lease.
"""
