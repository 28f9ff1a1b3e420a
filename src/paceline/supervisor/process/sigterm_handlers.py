"""Decides whether a process that has outlived SIGTERM may be saving its work."""

from collections.abc import Iterable
from typing import Any

from . import procfs

_PAUSE_SECONDS = 2.0  # between two writes of one save


class SigtermHandlers:
    """Knows in which processes only a library handles SIGTERM.

    The handlers of `paceline.train`, TensorFlow and JAX save only while the group is whole.
    """

    def __init__(self) -> None:
        self.framework_catches = False
        self._is_own: dict[int, bool] = {}  # as each process has reported

    def on_report(self, _rank: int, _round: int, body: Any) -> None:
        self._is_own = {pid: own for pid, own in self._is_own.items() if procfs.parent_of(pid)}
        self._is_own[int(body["pid"])] = bool(body["own"])

    def may_be_saving(self, terminated: Iterable[int]) -> bool:
        for pid in terminated:
            if procfs.stat(pid)[:1] in ([], ["Z"], ["T"]):
                continue
            # A wrapper around a rank only waits for that rank.
            is_rank = pid in self._is_own or self._has_library_handler(pid)
            ranks = [pid] if is_rank else list(filter(procfs.is_python, procfs.descendants(pid)))
            quick = list(filter(self._has_library_handler, ranks))
            if not quick or any(self._is_own.get(rank) for rank in ranks):
                return True
            # A library's handler also lets the script finish a write.
            if any(procfs.is_writing(rank, _PAUSE_SECONDS) for rank in quick):
                return True
        return False

    def _has_library_handler(self, pid: int) -> bool:
        if pid in self._is_own:
            return not self._is_own[pid]
        return self.framework_catches and procfs.is_python(pid)
