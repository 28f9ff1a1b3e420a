"""Hands out shards of data to trainers as they ask for them."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import supervisor_client
from .messages import log

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
# A job has one count of its progress, and steps say more than shards do.
script_reports_progress = False
_finished: set[str] = set()  # the queues that this process has seen to their end
_trained: set[str] = set()  # the queues of which this process has done a shard


class ShardError(RuntimeError):
    """The queue cannot continue."""


class Shards:
    """Yields this trainer's part of `data`, for each pass.

    A shard is done when the loop asks for the next shard. If its trainer is lost before that,
    another trainer gets the shard.

    `data` is a file pattern, or a sequence such as a list or a range, and must be the same for all
    trainers. With `size`, a shard is a slice of that many items. Otherwise it is one item.

    A model in memory is lost with its round, so a new round does every shard again. The queue
    continues instead after `load_state_dict`, or with `durable`. That option says that the script
    stores the work on a shard before it asks for the next shard.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | Sequence[Any],
        size: int | None = None,
        *,
        passes: int = 1,
        timeout: float = 1200,
        max_failures: int = 3,
        name: str = "default",
        durable: bool = False,
    ) -> None:
        _require_whole("size", 1 if size is None else size, 1)
        _require_whole("passes", passes, 1)
        _require_whole("max_failures", max_failures, 0)
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,40}", name):
            raise ValueError(f"name must be 1 to 40 letters, digits, _, . or -, not {name!r}")
        self.current_pass = 0  # of the current shard, counted from 1
        self._items, self._size, self._name = _items(data), size, name
        self._count = -(-len(self._items) // (size or 1))
        self._failure: str | None = None
        self._last_discard = 0
        self._has_shard = False
        self._position = 0
        self._loaded: int | None = None
        self._id = os.urandom(6).hex()
        self._settings: dict[str, Any] = {
            "name": name,
            "count": self._count,
            "digest": _digest(self._items, size),
            "passes": passes,
            "timeout": _seconds("timeout", timeout),
            "max_failures": max_failures,
            "durable": bool(durable),
        }
        supervisor_client.declare_resumable()

    def __iter__(self) -> Iterator[Any]:
        return self._from_queue() if supervisor_client.is_available() else self._by_rank()

    def fail(self, why: object = "the script marked it as failed") -> None:
        """Marks the current shard as failed, so that it is tried again. The loop continues."""
        self._failure = str(why)[:1000]

    def may_save(self, seconds: float = 600) -> bool:
        """Returns True for only one trainer, until it is gone or has not asked for `seconds`.

        A trainer that has not trained on a shard never gets True.
        """
        seconds = _seconds("seconds", seconds)
        trained = self._name in _trained or (self._has_shard and self._failure is None)
        if not supervisor_client.is_available():
            return trained and _rank_and_size()[0] == 0
        holder = f"{self._id}{os.getpid():x}"  # the child of a fork is someone else
        answer = self._ask_until(
            "chosen", verb="save", holder=holder, seconds=seconds, trained=trained
        )
        return trained and bool(answer["chosen"])

    def state_dict(self) -> dict[str, Any]:
        """Returns the position to save with the model. The current shard counts as not done."""
        return {"position": self._position, "digest": self._settings["digest"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes the queue. A trainer that loads a checkpoint calls it before its loop."""
        if state["digest"] != self._settings["digest"]:
            raise ShardError(f"the saved position of the queue {self._name!r} is for other data")
        _require_whole("position", state["position"], 0)
        self._position = self._loaded = state["position"]

    def _from_queue(self) -> Iterator[Any]:
        if self._name in _finished:
            raise ShardError(
                f"the queue {self._name!r} is finished, so this loop would get nothing; "
                "for epochs use passes=, and for other data another name="
            )
        holder, ticket, number = os.urandom(8).hex(), 0, 0
        while True:
            failure = self._failure if ticket else None
            question = {"holder": holder, "ticket": ticket, "failure": failure}
            answer = self._ask_until(
                "shard", "over", verb="next", position=self._loaded, **question
            )
            self._position = answer.get("position", 0)
            if answer.get("repeated") and self._loaded is None:
                log(
                    f"the queue {self._name!r} starts over, because the model that was trained on "
                    f"its {answer['repeated']} done shards was lost with the last round; if that "
                    "work is saved, use Shards.load_state_dict or Shards(durable=True)"
                )
            if answer["refused"]:
                log(f"{self._label(number)} took too long, and has been given to another trainer")
            if self._name == "default" and not script_reports_progress:
                supervisor_client.tell("progress", step=answer["step"], total=answer["total"])
            if "shard" not in answer:
                break
            number, ticket, self.current_pass = answer["shard"], answer["ticket"], answer["pass"]
            try:
                yield from self._hand_out(number)
            except GeneratorExit:
                self._leave(holder)
                raise
        _finished.add(self._name)
        if answer["hopeless"]:
            raise ShardError(f"every shard has failed in pass {answer['pass']}")
        if not ticket:
            log(f"all shards of the queue {self._name!r} are done; this trainer got none")

    def _ask_until(self, *awaited: str, **question: Any) -> dict[str, Any]:
        """Asks until the answer has one of the `awaited` fields."""
        pause, troubled = _FIRST_PAUSE_SECONDS, False
        while True:
            try:
                answer = supervisor_client.ask(
                    "shards", **self._settings, **question, heard=self._last_discard
                )
            except supervisor_client.SupervisorError as error:
                raise ShardError(str(error)) from None
            for each in answer.get("discards", ()):
                self._last_discard = each["number"]
                self._discarded(each["shard"], each["in_pass"], each["why"])
            if any(field in answer for field in awaited):
                return dict(answer)
            if "trouble" in answer and not troubled:
                log(f"waiting for the shard queue: {answer['trouble']}")
                troubled = True
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def _leave(self, holder: str) -> None:
        """Returns the current shard to the queue, in a thread, so that an exit does not wait."""

        def leave() -> None:
            with contextlib.suppress(supervisor_client.SupervisorError):
                supervisor_client.ask("shards", **self._settings, verb="leave", holder=holder)

        if not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):  # no new threads once the main one has ended
                (thread := threading.Thread(target=leave, daemon=True)).start()
                thread.join(_LONGEST_PAUSE_SECONDS)

    def _by_rank(self) -> Iterator[Any]:
        """Gives each rank a fixed part of the shards, for a run without Paceline."""
        rank, ranks = _rank_and_size()
        for done in range(self._settings["passes"]):
            self.current_pass = done + 1
            for number in range(rank, self._count, ranks):
                # A rank does not know how far the others are, so only a single rank has a position.
                self._position = done * self._count + number if ranks == 1 else 0
                if done * self._count + number < (self._loaded or 0):
                    continue
                for _ in range(self._settings["max_failures"] + 1):
                    yield from self._hand_out(number)
                    if self._failure is None:
                        break
                else:
                    self._discarded(number, self.current_pass, str(self._failure))

    def _hand_out(self, number: int) -> Iterator[Any]:
        self._failure, self._has_shard = None, True
        yield self._shard(number)
        self._has_shard = False
        if self._failure is None:
            _trained.add(self._name)

    def _shard(self, number: int) -> Any:
        size = self._size
        return self._items[number * size : (number + 1) * size] if size else self._items[number]

    def _label(self, number: int) -> str:
        shard = self._shard(number)
        named = isinstance(shard, (str, os.PathLike, range))
        return f"shard {number}" + (f" ({str(shard)[:200]})" if named else "")

    def _discarded(self, number: int, in_pass: int, why: str) -> None:
        log(f"{self._label(number)} is discarded from pass {in_pass}: {why}")


def _items(data: Any) -> Sequence[Any]:
    if isinstance(data, (str, os.PathLike)):
        pattern = os.fspath(data)
        if os.path.isdir(pattern):
            pattern = os.path.join(glob.escape(pattern), "*")
        if files := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
            return files
        raise FileNotFoundError(f"no file matches {pattern}")
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"data must have an order, like a list; a {type(data).__name__} has none")
    if not len(data):
        raise ValueError("data is empty")
    items: Sequence[Any] = data[:] if isinstance(data, list) else data  # it may be shuffled later
    return items


def _digest(items: Sequence[Any], size: int | None) -> str:
    """Hashes the names and numbers among the items, which are equal in every process."""
    names: Any = repr(items) if isinstance(items, range) else len(items)
    if isinstance(items, (list, tuple)):
        names = [str(i) if isinstance(i, (str, int, range, os.PathLike)) else None for i in items]
    return hashlib.sha256(json.dumps([names, size]).encode()).hexdigest()[:16]


def _rank_and_size() -> tuple[int, int]:
    for names in supervisor_client.RANK_VARIABLES:
        with contextlib.suppress(KeyError, ValueError):
            rank, ranks = (int(os.environ[name]) for name in names)
            if 0 <= rank < ranks:
                return rank, ranks
    return 0, 1


def _require_whole(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _seconds(name: str, value: Any) -> float:
    if not isinstance(value, (int, float)) or not value > 0:
        raise ValueError(f"{name} must be a number above 0, not {value!r}")
    return float(min(value, 2**31))
