"""Installs Paceline in a cluster, and removes it."""
