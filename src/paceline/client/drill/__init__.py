"""Tests whether a job survives faults. `docs/start/drill.md` describes it."""
