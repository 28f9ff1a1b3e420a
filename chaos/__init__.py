"""Seeded random faults over real jobs, and checks of the outcome. See docs/development/chaos.md."""
