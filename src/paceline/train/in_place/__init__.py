"""Recovers from a fault while the surviving ranks keep their processes."""
