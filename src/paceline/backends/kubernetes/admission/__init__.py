"""Admits the jobs of a cluster, with our scheduler, with Kueue or with a gang scheduler."""
