"""Learns from a local rank's imports which modules its warm parent should preload."""

from collections import Counter
from itertools import takewhile
from typing import Any

from paceline.protocol.messages import PreloadedImport

from ..masking.mask import is_credential
from ..masking.redaction import masked

_MAX_STEPS = 1000
# The first mismatch may be an edit of the script; a second shows a value that keeps changing.
_MAX_MISMATCHES = 2


class PreloadPlan:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.banned: set[str] = set()
        self.scan = True  # whether the imports with which the script begins come first
        self._mismatches: Counter[str] = Counter()
        self._latest: dict[str, dict[str, Any]] = {}  # by module
        self._learning = True

    def begin_rank(self) -> None:
        self._learning = True

    def learn(self, step: dict[str, Any], doubtful: bool) -> bool:
        """Considers an import that a rank has made. Returns whether the plan has grown.

        A `doubtful` import has used a variable or directory that the script chose. It is preloaded,
        and what follows it too, only once two rounds in a row have chosen the same.
        """
        module = step["module"]
        if any(module == known["module"] for known in self.steps):
            return False
        if doubtful and self._latest.get(module) != step:
            self._learning = False
        self._latest[module] = step
        if self._learning and len(self.steps) < _MAX_STEPS:
            self.steps.append(step)
            return True
        return False

    def reject(self, module: str, step: int) -> None:
        """Bans a module, and drops the later steps, which were learned with that module loaded."""
        self.banned.add(module)
        del self.steps[step:]
        self._learning = False

    def discard(self, module: str) -> bool:
        """Drops a plan that a rank has found stale. Returns whether `module` is now banned."""
        self.steps, self.scan, self._learning = [], False, True
        self._mismatches[module] += 1
        if self._mismatches[module] >= _MAX_MISMATCHES:
            self.banned.add(module)
        return module in self.banned

    def shareable_steps(self) -> list[PreloadedImport]:
        """Returns the steps that hold no secret and are also valid in other replicas."""
        return [
            PreloadedImport(module=step["module"], given=step["given"])
            for step in takewhile(_is_shareable, self.steps)
        ]


def _is_shareable(step: dict[str, Any]) -> bool:
    values = step["given"].items()
    secret = any(v and (masked(v) != v or is_credential(name, v)) for name, v in values)
    return not secret and not step.get("folder")
