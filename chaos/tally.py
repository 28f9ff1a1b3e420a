"""What a run has done and found."""

import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from chaos.invariants import Breach


@dataclass(frozen=True)
class Finding:
    episode: int
    job: str
    breach: Breach


class Tally:
    def __init__(self, diary: Path) -> None:
        self.faults: Counter[str] = Counter()
        self.findings: list[Finding] = []
        self.episode = 0
        self.weighed = 0  # jobs whose weights have been compared
        self._diary = diary
        self._lock = threading.Lock()

    def landed(self, kind: str, job: str = "", detail: str = "") -> None:
        """Counts a fault. Call it only after the fault's effect has been observed."""
        with self._lock:
            self.faults[kind] += 1
        self.write(job, f"{kind} {detail}")

    def broken(self, job: str, *breaches: Breach) -> None:
        for breach in breaches:
            with self._lock:
                if any((each.job, each.breach) == (job, breach) for each in self.findings):
                    continue
                self.findings.append(Finding(self.episode, job, breach))
            self.write(job, f"BROKEN {breach.invariant}: {breach.text}")

    def write(self, job: str, text: str) -> None:
        with self._diary.open("a") as diary:
            diary.write(f"{time.time():.3f} episode {self.episode} {job or '*'}: {text}\n")
