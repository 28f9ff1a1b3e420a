"""Measures Paceline with thousands of jobs and replicas. See docs/development/scalability.md."""
