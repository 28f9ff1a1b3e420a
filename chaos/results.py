"""What a run has done and found."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from chaos.invariants import Violation


@dataclass(frozen=True)
class Finding:
    episode: int
    job: str
    violation: Violation


class Results:
    def __init__(self, path: Path) -> None:
        self.faults: Counter[str] = Counter()
        self.outcomes: Counter[str] = Counter()  # of a run with --in-place
        self.findings: list[Finding] = []
        self.episode = 0
        self.compared = 0  # jobs whose weights have been compared
        self._path = path
        self._lock = threading.Lock()

    def count_fault(self, kind: str, job: str = "", detail: str = "") -> None:
        """Counts a fault. Call it only after the fault's effect has been observed."""
        with self._lock:
            self.faults[kind] += 1
        self.write(job, f"{kind} {detail}")

    def count_outcome(self, outcome: str, job: str, faults: int) -> None:
        with self._lock:
            self.outcomes[outcome] += faults
        self.write(job, outcome)

    def add_violations(self, job: str, *violations: Violation) -> None:
        for violation in violations:
            with self._lock:
                if any((each.job, each.violation) == (job, violation) for each in self.findings):
                    continue
                self.findings.append(Finding(self.episode, job, violation))
            self.write(job, f"BROKEN {violation.invariant}: {violation.text}")

    def write(self, job: str, text: str) -> None:
        with self._path.open("a") as log:
            log.write(f"{time.time():.3f} episode {self.episode} {job or '*'}: {text}\n")
