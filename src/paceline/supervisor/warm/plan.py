"""Which imports one local rank's warm parent makes, learned from what its ranks have imported."""

from collections import Counter
from itertools import takewhile
from typing import Any

from paceline.protocol.messages import PreloadedImport

from ..masking.credentials import is_credential
from ..masking.redaction import masked

_MAX_STEPS = 1000
# The first time may have been an edit of the script; a second shows a value that keeps changing.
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
        """Whether the plan has grown.

        A `doubtful` import has used a variable or a folder that the script chose. It is preloaded,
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
        """Later steps were learned without regard to what this import does to the process."""
        self.banned.add(module)
        del self.steps[step:]
        self._learning = False

    def discard(self, module: str) -> bool:
        """A rank has found that the plan does not hold. Returns whether `module` is now banned."""
        self.steps, self.scan, self._learning = [], False, True
        self._mismatches[module] += 1
        if self._mismatches[module] >= _MAX_MISMATCHES:
            self.banned.add(module)
        return module in self.banned

    def shareable_steps(self) -> list[PreloadedImport]:
        """As much as may leave this replica, and holds in another."""
        return [
            PreloadedImport(module=step["module"], given=step["given"])
            for step in takewhile(_is_shareable, self.steps)
        ]


def _is_shareable(step: dict[str, Any]) -> bool:
    values = step["given"].items()
    secret = any(v and (masked(v) != v or is_credential(name, v)) for name, v in values)
    return not secret and not step.get("folder")
