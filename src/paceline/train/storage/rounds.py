"""Fences off an old round that is still running, as on a node that has lost its network.

Each start records in DIRECTORY/rounds.json the step at which it took over. What an earlier round
has saved after that step is stale. The numbers are the job's rounds, or are higher in a directory
that an earlier run has used.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..messages import log_once

_VERSION = 1
_REMEMBERED = 100  # rounds, besides those that still have a checkpoint


def check_version(document: dict[str, Any], path: Path, known: int) -> None:
    if document["version"] > known:
        raise RuntimeError(f"{path} was written by a newer Paceline; upgrade this one")


def current_job() -> tuple[str, int]:
    """Returns the id and the round of the Paceline job, or an empty id and 0."""
    round_ = int(os.environ.get("PACELINE_ROUND") or 0)
    return os.environ.get("TORCHELASTIC_RUN_ID", "") if round_ else "", round_


class Rounds:
    """The contents of rounds.json when this object was created."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "rounds.json"
        try:
            stored = json.loads(self._path.read_bytes())
            check_version(stored, self._path, _VERSION)
            self.latest: int = stored["round"]
            self._job = stored["job"], stored["jobRound"]
            self._ended = {int(round_): step for round_, step in stored["ended"].items()}
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            self.latest, self._job, self._ended = 0, ("", 0), {}

    def is_stale(self, round_: int, step: int) -> bool:
        return bool(step > self._ended.get(round_, step))

    def knows(self, round_: int, job: str) -> bool:
        """Returns whether that round of that job has used this directory."""
        return round_ in self._ended or (round_, job) == (self.latest, self._job[0])

    def ended_at(self, round_: int) -> int:
        return int(self._ended[round_])

    def check_turn(self) -> None:
        (job, round_), (their_job, their_round) = current_job(), self._job
        if job and job == their_job and round_ < their_round:
            raise RuntimeError(f"this is round {round_}, but round {their_round} has taken over")

    def take_over(self, seen: Iterable[int], step: int, *, record: bool) -> int:
        """Starts a round and returns its number. `seen` are the rounds that have saved."""
        earlier = {self.latest, *seen}
        job, job_round = current_job()
        self.latest = max(max(earlier) + 1, job_round)
        earlier |= set(sorted(self._ended)[-_REMEMBERED:])
        self._ended = {r: min(step, self._ended.get(r, step)) for r in sorted(earlier) if r}
        if record:
            self._write(round=self.latest, job=job, jobRound=job_round, ended=self._ended)
        return self.latest

    def _write(self, **fields: object) -> None:
        # Not synced, which would slow every restart: closing it lets other nodes see it.
        draft = self._path.with_suffix(f".{self.latest}.new")
        try:
            draft.write_text(json.dumps({"version": _VERSION, **fields}))
            draft.replace(self._path)
        except OSError as error:
            if draft.exists():
                draft.unlink()
            log_once(f"cannot write {self._path}: {error.strerror}")
