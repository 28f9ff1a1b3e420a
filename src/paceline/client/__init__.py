"""Reaches jobs on any back end. `base.py` and `targets.py` state what a back end provides."""
