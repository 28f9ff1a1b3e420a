"""Tries a job against faults. `docs/start/drill.md` describes it."""
