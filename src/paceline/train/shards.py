"""Data that trainers share out among themselves as they go. See `docs/guides/shards.md`."""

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

from . import desk

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
# A job has one count of its progress, and steps say more than shards do.
script_reports_progress = False
_finished: set[str] = set()  # the queues that this process has seen to their end
_trained: set[str] = set()  # the queues of which this process has done a shard


class ShardError(RuntimeError):
    """The queue cannot go on."""


class Shards:
    """Yields this trainer's part of `data`, pass after pass. A shard is done when the loop asks
    for the next one; if its trainer is lost before that, another gets it.

    `data` is a pattern for files, or a sequence such as a list or a range, and must be the same for
    all trainers. With `size`, a shard is a slice of so many items, and otherwise one item.

    A model in memory ends with its round, so a new round does every shard again. It goes on
    instead after `load_state_dict`, or with `durable`, which says that the script has stored the
    work on a shard by the time that it asks for the next.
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
            raise ValueError(f"name has at most 40 letters, digits, _, . and -; not {name!r}")
        self._pass = 0
        self._items, self._size, self._name = _items(data), size, name
        self._count = -(-len(self._items) // (size or 1))
        self._failure: str | None = None
        self._heard = 0
        self._has_shard = False
        self._position = 0
        self._loaded: int | None = None
        self._mark = os.urandom(6).hex()
        self._terms: dict[str, Any] = {
            "name": name,
            "count": self._count,
            "digest": _digest(self._items, size),
            "passes": passes,
            "timeout": _seconds("timeout", timeout),
            "max_failures": max_failures,
            "durable": bool(durable),
        }
        desk.declare_resumable()

    @property
    def current_pass(self) -> int:
        """Of the shard in hand, from 1."""
        return self._pass

    def __iter__(self) -> Iterator[Any]:
        return self._from_queue() if desk.is_open() else self._by_rank()

    def fail(self, why: object = "the script gave it up") -> None:
        """The shard in hand is not done, and is to be tried again. The loop goes on."""
        self._failure = str(why)[:1000]

    def may_save(self, seconds: float = 600) -> bool:
        """True for one trainer only, until that one has gone or has not asked for `seconds`.

        Never for a trainer that has not trained on a shard.
        """
        seconds = _seconds("seconds", seconds)
        trained = self._name in _trained or (self._has_shard and self._failure is None)
        if not desk.is_open():
            return trained and _place()[0] == 0
        holder = f"{self._mark}{os.getpid():x}"  # the child of a fork is someone else
        answer = self._insist(
            "chosen", verb="save", holder=holder, seconds=seconds, trained=trained
        )
        return trained and bool(answer["chosen"])

    def state_dict(self) -> dict[str, Any]:
        """How far the queue is, to be saved with the model. The shard in hand is not done."""
        return {"position": self._position, "digest": self._terms["digest"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every trainer calls it before its loop, where the model has come from a checkpoint."""
        if state["digest"] != self._terms["digest"]:
            raise ShardError(f"the saved position of the queue {self._name!r} is of other data")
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
            answer = self._insist("shard", "over", verb="next", position=self._loaded, **question)
            self._position = answer.get("position", 0)
            if answer.get("repeated") and self._loaded is None:
                _say(
                    f"the queue {self._name!r} starts over, because the model that was trained on "
                    f"its {answer['repeated']} done shards has ended with the last round; if that "
                    "work is saved, use Shards.load_state_dict or Shards(durable=True)"
                )
            if answer["refused"]:
                _say(f"{self._label(number)} took too long, and has been given to another trainer")
            if self._name == "default" and not script_reports_progress:
                desk.tell("progress", step=answer["step"], total=answer["total"])
            if "shard" not in answer:
                break
            number, ticket, self._pass = answer["shard"], answer["ticket"], answer["pass"]
            try:
                yield from self._hand_out(number)
            except GeneratorExit:
                self._leave(holder)
                raise
        _finished.add(self._name)
        if answer["hopeless"]:
            raise ShardError(f"every shard has failed in pass {answer['pass']}")
        if not ticket:
            _say(f"all shards of the queue {self._name!r} are done; this trainer got none")

    def _insist(self, *awaited: str, **question: Any) -> dict[str, Any]:
        """Asks until the answer has one of the `awaited` fields."""
        pause, troubled = _FIRST_PAUSE_SECONDS, False
        while True:
            try:
                answer = desk.ask("shards", **self._terms, **question, heard=self._heard)
            except desk.DeskError as error:
                raise ShardError(str(error)) from None
            for each in answer.get("discards", ()):
                self._heard = each["number"]
                self._discarded(each["shard"], each["in_pass"], each["why"])
            if any(field in answer for field in awaited):
                return dict(answer)
            if "trouble" in answer and not troubled:
                _say(f"waiting for the shard queue: {answer['trouble']}")
                troubled = True
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)

    def _leave(self, holder: str) -> None:
        """From a thread, as neither an exit nor an exception may wait for the controller."""

        def leave() -> None:
            with contextlib.suppress(desk.DeskError):
                desk.ask("shards", **self._terms, verb="leave", holder=holder)

        if not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):  # no new threads once the main one has ended
                (thread := threading.Thread(target=leave, daemon=True)).start()
                thread.join(_LONGEST_PAUSE_SECONDS)

    def _by_rank(self) -> Iterator[Any]:
        """With nobody to ask, each rank takes a fixed part."""
        rank, ranks = _place()
        for done in range(self._terms["passes"]):
            self._pass = done + 1
            for number in range(rank, self._count, ranks):
                # A rank does not know how far the others are, so only a lone one has a position.
                self._position = done * self._count + number if ranks == 1 else 0
                if done * self._count + number < (self._loaded or 0):
                    continue
                for _ in range(self._terms["max_failures"] + 1):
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
        _say(f"{self._label(number)} is discarded from pass {in_pass}: {why}")


def _items(data: Any) -> Sequence[Any]:
    if isinstance(data, (str, os.PathLike)):
        pattern = os.fspath(data)
        if os.path.isdir(pattern):
            pattern = os.path.join(glob.escape(pattern), "*")
        if files := sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True))):
            return files
        raise FileNotFoundError(f"no file matches {pattern}")
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"data must have an order, as a list has; a {type(data).__name__} has none")
    if not len(data):
        raise ValueError("data is empty")
    items: Sequence[Any] = data[:] if isinstance(data, list) else data  # it may be shuffled later
    return items


def _digest(items: Sequence[Any], size: int | None) -> str:
    """Of what is sure to read alike in every process: names and numbers."""
    names: Any = repr(items) if isinstance(items, range) else len(items)
    if isinstance(items, (list, tuple)):
        names = [str(i) if isinstance(i, (str, int, range, os.PathLike)) else None for i in items]
    return hashlib.sha256(json.dumps([names, size]).encode()).hexdigest()[:16]


def _place() -> tuple[int, int]:
    for names in desk.PLACES:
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


def _say(text: str) -> None:
    print(f"paceline.train: {text}", file=sys.stderr, flush=True)
