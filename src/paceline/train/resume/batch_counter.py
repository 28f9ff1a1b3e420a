"""Counts how many of a `Sampler`'s batches the script has trained on.

A script that accumulates gradients takes several batches for one commit, and a loader prefetches
batches that the script has not seen yet. A DataLoader counts the batches that it has yielded.
Further prefetching, as by a wrapper, is measured at the first backward pass.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import loop_source


def _calling_loader() -> Any:
    """Returns the multi-process DataLoader iterator that is asking for a batch, or None."""
    for frame in loop_source.callers():
        if frame.f_code.co_filename.endswith("dataloader.py"):
            caller = frame.f_locals.get("self")
            if hasattr(caller, "_num_yielded") and getattr(caller, "_num_workers", None):
                return caller
    return None


class BatchCounter:
    """Counts one pass over the remaining batches of an epoch."""

    def __init__(self, epoch: int, length: int, earlier: BatchCounter | None = None) -> None:
        """The next commit also covers what is not committed of the `earlier` pass."""
        self.epoch, self.length, self.given, self.committed = epoch, length, 0, 0
        self.is_exhausted = False
        self.first = 0  # the samples of the epoch that were committed before this pass
        self.missed = ""  # a test of the script that would miss this pass's last optimizer step
        loader = _calling_loader()
        # Its attributes alone, since its workers end only when the iterator is freed.
        self._counts = vars(loader) if loader is not None else None
        self._loader = weakref.ref(loader) if loader is not None else None
        self.has_persistent_workers = bool(getattr(loader, "_persistent_workers", False))
        self._thread = threading.get_ident()
        self._prefetched: int | None = None
        self._at_backward: int | None = None
        self._at_commits: list[int] = []
        if earlier:
            self.committed = earlier.committed - earlier.length
            self._prefetched = earlier._prefetched
            self._at_commits = [each - earlier.length for each in earlier._at_commits]
            if earlier._at_backward is not None:
                self._at_backward = earlier._at_backward - earlier.length

    @property
    def is_used_up(self) -> bool:
        """Whether the script has taken every batch for training, and not only to look at it."""
        return self.is_exhausted and self._prefetched is not None and self._taken() == self.length

    @property
    def has_ended(self) -> bool:
        """Whether the script's loop over the batches is known to be over."""
        if self._loader is None:
            return self.is_exhausted and not self._prefetched
        is_gone = self._loader() is None or bool(self._counts and self._counts.get("_shutdown"))
        return is_gone and self._taken() == self.length and not self._prefetched

    @property
    def is_committed(self) -> bool:
        """Whether every batch that the script has taken is committed."""
        return not self._prefetched and self._taken() == self.committed

    @property
    def has_workers(self) -> bool:
        return self._loader is not None

    @property
    def is_used(self) -> bool:
        return self._taken() == self.length

    def intercept(self, before_batch: Callable[[], None]) -> None:
        """Calls the function whenever the script asks the loader with workers for a batch."""
        reference = self._loader
        assert reference
        assert self._counts

        def next_data(loader: Any) -> Any:
            before_batch()
            return type(loader)._next_data(loader)

        self._counts["_next_data"] = lambda: next_data(reference())

    def rewind(self, committed: int, batches: Iterator[Any]) -> None:
        """Goes back to a batch. A loader drops what it has prefetched, and reads `batches`."""
        self.given = self.committed = committed
        self.is_exhausted, self._at_backward, self._prefetched = False, None, 0
        self._at_commits = [committed] * 2
        if loader := self._loader and self._loader():
            loader._sampler_iter = iter(())
            for _ in range(loader._send_idx - loader._rcvd_idx):
                with contextlib.suppress(Exception):  # the batch will be loaded again
                    type(loader)._next_data(loader)
            loader._sampler_iter, loader._num_yielded = batches, committed
            for _ in range(loader._prefetch_factor * loader._num_workers):
                loader._try_put_index()

    def uncommitted(self) -> int:
        """Returns the number of uncommitted batches before the batch that is being trained on."""
        if self._prefetched is None or self._thread != threading.get_ident():
            return 0
        return max(0, self._taken() - self._prefetched - 1 - self.committed)

    def note_backward(self) -> None:
        self._at_backward = self._taken()
        if self._prefetched is None:
            self._prefetched = max(0, self._at_backward - 1)

    def commit(self, usual: int) -> int:
        """Returns how many batches this commit covers. Each earlier commit covered `usual`."""
        seen = self._taken() if self._at_backward is None else self._at_backward
        self._at_backward = None
        if self._thread != threading.get_ident():  # a thread prefetches a varying number
            self._prefetched = self.length
            return 1
        if self._prefetched is None:
            self._prefetched = seen - 1 if self.is_exhausted and self._loader is None else 0
        if len(self._at_commits) < 2:
            self._at_commits.append(seen)
            if len(self._at_commits) == 2 and self._at_commits[0] < seen < self.length:
                # A script that takes all batches of a step before any backward prefetches none.
                self._prefetched = min(self._prefetched, max(0, 2 * self._at_commits[0] - seen))
        least = usual if self._prefetched and seen == self.length else 1
        count = max(seen - self._prefetched - self.committed, least)
        self.committed += count
        return count

    def _taken(self) -> int:
        return int(self._counts["_num_yielded"]) if self._counts else self.given
