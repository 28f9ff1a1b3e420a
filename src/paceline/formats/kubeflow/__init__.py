"""Reads the job kinds of Kubeflow's Training Operator and MPI Operator."""
