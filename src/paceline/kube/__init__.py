"""A Kubernetes API client for the operator and the command line. It knows nothing about jobs."""
