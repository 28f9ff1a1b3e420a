"""Watches a job from a thread, so that the caller can do other things and give up in time."""

import contextlib
import queue
import threading
from typing import Any

from paceline.client.base import Client, Job

POLL_SECONDS = 0.05  # between two looks at the output of a job that is watched


class Watcher:
    def __init__(self, client: Client, job: Job) -> None:
        self.job = job
        self.deleted = False
        self.incidents: list[dict[str, Any]] = []  # for the caller to take
        self._updates: queue.SimpleQueue[dict[str, Any] | Exception] = queue.SimpleQueue()
        self._stop = threading.Event()
        threading.Thread(target=self._watch, args=(client,), daemon=True).start()

    def advance(self, timeout: float | None) -> bool:
        """Moves on by one change, if one comes in time. No state is skipped."""
        with contextlib.suppress(queue.Empty):
            update = self._updates.get(timeout=timeout)
            if isinstance(update, Exception):
                raise update
            self.job, self.deleted = update["job"], update["deleted"]
            self.incidents += update["incidents"]
            return True
        return False

    def close(self) -> None:
        """Lets the thread and its connection go, which a program that lives long must do."""
        self._stop.set()

    def _watch(self, client: Client) -> None:
        try:
            for update in client.watch(self.job, self._stop):
                self._updates.put(update)
        except Exception as error:
            self._updates.put(error)
