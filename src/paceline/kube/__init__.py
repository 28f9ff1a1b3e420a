"""A client for the Kubernetes API, for the operator and the command line. It knows no job."""
