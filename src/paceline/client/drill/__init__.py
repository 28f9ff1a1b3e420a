"""Tests whether a job survives faults. `docs/drill.md` describes it."""
