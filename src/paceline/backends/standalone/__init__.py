"""The job store and the user API of a controller that runs without Kubernetes.

Jobs are rows of an SQLite database, and commands arrive on a Unix socket. `backends.local` runs
the replicas.
"""
