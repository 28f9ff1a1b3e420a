"""Collects the ranks' steps, from their output or their reports, and sends them to the controller.

Output is only queued as it comes, and read a moment later in a small share of the supervisor's
time. If there is very much output, most of it is skipped.
"""

import asyncio
import contextlib
import itertools
import math
import re
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from paceline.protocol.messages import Order
from paceline.protocol.progress import (
    MAX_METRICS,
    MAX_STEP,
    Bounds,
    Confidence,
    RankProgress,
    ReplicaProgress,
    StepCount,
)

from ..controller_client import ControllerClient
from ..masking.redaction import masked
from . import parser
from .parser import StepCounter, first_not_finite

_READ_SECONDS, _SEND_SECONDS = 0.1, 1.0
_PAUSE_FACTOR = 30  # after each reading, so many times as long as it took
_PATTERN_SECONDS = 0.2  # of CPU time, for one reading of one rank
_QUEUE_BYTES = 64 << 10
_LINE_BYTES = 1 << 10
_FIRST_LINES, _LAST_LINES = 16, 64  # of one reading of one rank
_MAX_RANKS = 1024
_BREAK = re.compile(rb"[\r\n]")
_WORTH_READING = re.compile(
    rb"/\d|/\?|step|iter|epoch|loss|batch|updates|it \[|\]\t", re.IGNORECASE
)
# Evidence of a steady pace is this many samples, which are at least this far apart.
_LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLE_SECONDS = 16, 120, 0.25


def _as_step(value: Any) -> int | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return int(value) if is_number and 0 <= value <= MAX_STEP else None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)


def _step_and_name(reported: Any) -> tuple[int, str] | None:
    step = _as_step(reported.get("step")) if isinstance(reported, dict) else None
    return None if step is None else (step, str(reported.get("what", "the state"))[:200])


class StepHistory:
    """Collects one rank's steps in one round, and computes its `RankProgress`."""

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._latest: tuple[StepCount, float] | None = None
        self._first = 0, 0.0
        self._first_epoch: int | None = None
        self._bad_metric: tuple[int, str] | None = None
        self._bad_state: tuple[int, str] | None = None
        self._stride = 0
        self._resumed: int | None = None
        self._steps: deque[tuple[float, int]] = deque(maxlen=_MOST_SAMPLES)
        self._busy: deque[float] = deque(maxlen=_MOST_SAMPLES)

    @property
    def has_begun(self) -> bool:
        return self._latest is not None

    def on_rank_progress(self, body: dict[str, Any], time: float) -> None:
        """Adds a report from `paceline.train`, without any value that is not a valid number."""
        if (resumed := _as_step(body.get("resumed"))) is not None:
            self._resumed = resumed
        if "not_finite" in body:
            self._bad_state = _step_and_name(body["not_finite"])
        if (step := _as_step(body.get("step"))) is None or step == self._resumed:
            return
        given = body["metrics"] if isinstance(body.get("metrics"), dict) else {}
        fit = ((name, value) for name, value in given.items() if _is_finite(value))
        metrics = {name[:64]: float(value) for name, value in itertools.islice(fit, MAX_METRICS)}
        bad = first_not_finite({k[:64]: v for k, v in given.items() if isinstance(v, float)})
        if self._latest and not (metrics or bad):
            metrics, bad = self._latest[0].metrics, self._latest[0].not_finite
        total, epoch, epochs = (_as_step(body.get(k)) or None for k in ("total", "epoch", "epochs"))
        count = StepCount(
            step, total, Confidence.TOLD, epoch, epochs, metrics=metrics, not_finite=bad
        )
        busy = body.get("busy")
        self.add(count, time, busy if _is_finite(busy) and busy is not None and busy >= 0 else None)

    def add(self, count: StepCount, time: float, busy: float | None = None) -> None:
        since = self._bad_metric or (count.step, count.not_finite)
        self._bad_metric = since if count.not_finite else None
        if self._latest is None:
            self._first, self._first_epoch = (count.step, time), count.epoch
        elif count.step == self._latest[0].step:
            self._latest = count, self._latest[1]
            return
        elif count.step < self._latest[0].step:
            self._steps.clear()
        else:
            self._stride = count.step - self._latest[0].step
        self._latest = count, time
        if not self._steps or time >= self._steps[-1][0] + _SAMPLE_SECONDS:
            self._steps.append((time, count.step))
        if busy is not None:  # the rank has timed this itself, so its arrival time does not matter
            self._busy.append(busy)

    def progress(self) -> RankProgress | None:
        if self._latest is None:
            return None
        (count, time), (first_step, first_time) = self._latest, self._first
        speed = self._stride, self._resumed, self._seconds(), self._busy_seconds()
        bad = self._bad_state or self._bad_metric
        return RankProgress(
            self._rank, count, time, first_step, first_time, *speed, self._first_epoch, bad
        )

    def _seconds(self) -> Bounds | None:
        """Bounds the step time by the mean, which a long save moves, and the median."""
        if len(self._steps) < _LEAST_SAMPLES:
            return None
        each = sorted((b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(self._steps))
        (began, first), (ended, last) = self._steps[0], self._steps[-1]
        low, high = sorted([each[len(each) // 2], (ended - began) / (last - first)])
        return low, high

    def _busy_seconds(self) -> Bounds | None:
        if len(self._busy) < _LEAST_SAMPLES:
            return None
        each = sorted(self._busy)
        return each[len(each) // 4], each[len(each) // 2]


@contextlib.contextmanager
def _cpu_time_limit(seconds: float) -> Iterator[None]:
    """Raises TimeoutError in the block after so much CPU time. It can interrupt `re`."""

    def interrupt(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class _Source:
    def __init__(self, name: str) -> None:
        self.rank = int(name) if name.isdecimal() else None
        self.counter = StepCounter()
        self.restart()

    def restart(self) -> None:
        self.counter.restart()
        self.history = StepHistory(self.rank)
        self._queue: deque[tuple[float, str, bytes]] = deque()
        self._size = 0
        self._unended: dict[str, bytes] = {}

    def put(self, stream: str, data: bytes) -> None:
        self._queue.append((time.time(), stream, data))
        self._size += len(data)
        while self._size - len(self._queue[0][2]) >= _QUEUE_BYTES:
            _, dropped, data = self._queue.popleft()
            self._size -= len(data)
            self._unended.pop(dropped, None)

    def lines(self, worth: Callable[[bytes], object]) -> list[tuple[float, str]]:
        found = []
        while self._queue:
            when, stream, data = self._queue.popleft()
            text = self._unended.get(stream, b"") + data
            *lines, rest = _BREAK.split(text)
            # A bar is drawn whole and never ended. Any other line may yet gain a digit.
            is_bar = text[-len(rest) - 1 :].startswith(b"\r")
            self._unended[stream] = b"\r" * is_bar + rest[:_LINE_BYTES]
            whole = filter(None, [*lines, rest] if is_bar else lines)
            found += [(when, line[:_LINE_BYTES]) for line in whole]
        self._size = 0
        found = [each for each in found if worth(each[1])]
        del found[_FIRST_LINES:-_LAST_LINES]
        return [(when, line.decode(errors="replace")) for when, line in found]

    def add(self, reading: parser.Reading, when: float) -> None:
        false_starts = self.counter.false_starts
        if count := self.counter.add(reading):
            if self.counter.false_starts != false_starts:
                self.history = StepHistory(self.rank)
            self.history.add(count, when)


class ProgressTracker:
    def __init__(self, client: ControllerClient, warn: Callable[[str], None]) -> None:
        self._client, self._warn = client, warn
        self._round = 0  # while its ranks run
        self._trains = True
        self._pattern = ""
        self._refused = ""
        self._sources: dict[str, _Source] = {}
        self._reported: dict[int, StepHistory] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._read_after = self._send_after = 0.0
        self._has_unsent = False  # there is news that has not been sent

    def on_order(self, order: Order) -> None:
        self._trains = not order.get("helps")
        if (pattern := order.get("progress_pattern", "")) != self._pattern:
            self._pattern = pattern
            self._sources.clear()

    def begin(self, round_: int) -> None:
        self._round, self._send_after, self._read_after = round_ if self._trains else 0, 0, 0
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._reported.clear()
        for source in self._sources.values():
            source.restart()

    def end(self) -> None:
        """Sends the last steps. Call it before the end of the round is reported."""
        self._read()
        self._send()
        self._round = 0

    def on_output(self, source: str, stream: str, data: bytes) -> None:
        if self._round and not any(history.has_begun for history in self._reported.values()):
            if source not in self._sources:
                self._sources[source] = _Source(source)
            self._sources[source].put(stream, data)
            self._schedule(self._read_after)

    def on_rank_progress(self, rank: int, round_: int, body: Any) -> bool:
        """Takes a report from `paceline.train`. Returns whether it counts as activity."""
        if not (self._round and round_ == self._round and isinstance(body, dict)):
            return False
        if rank not in self._reported and len(self._reported) < _MAX_RANKS:
            self._reported[rank] = StepHistory(rank if 0 <= rank < 2**31 else None)
        if history := self._reported.get(rank):
            history.on_rank_progress(body, time.time())
            self._schedule(self._send_after)
        return True

    def _schedule(self, when: float) -> None:
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_at(max(when, loop.time() + _READ_SECONDS), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, began = None, time.thread_time()
        if not self._round:
            return
        changed = self._read() or bool(self._reported) or self._has_unsent
        now = asyncio.get_running_loop().time()
        # What a stalled controller has not taken yet would only hold up the next report.
        self._has_unsent = changed and (now < self._send_after or self._client.is_congested)
        if changed and not self._has_unsent and self._send():
            self._send_after = now + _SEND_SECONDS
        self._read_after = now + _PAUSE_FACTOR * (time.thread_time() - began)
        if self._has_unsent:
            self._schedule(self._read_after)

    def _read(self) -> bool:
        """Parses the queued output. Returns whether it held any reading."""
        some = False
        for source in self._sources.values():
            lines = source.lines(bool if self._pattern else _WORTH_READING.search)
            texts = [text for _, text in lines]
            readings = self._read_with_pattern(texts) if self._pattern else map(parser.read, texts)
            for (when, _), reading in zip(lines, readings, strict=False):
                if reading:
                    source.add(reading, when)
                    some = True
        return some

    def _read_with_pattern(self, lines: list[str]) -> list[parser.Reading | None]:
        if not lines or self._pattern == self._refused:
            return []
        try:
            with _cpu_time_limit(_PATTERN_SECONDS):
                pattern = re.compile(self._pattern)
                return [parser.read_with_pattern(pattern, line) for line in lines]
        except TimeoutError:
            why = "it takes too long on this output; avoid one repetition inside another"
        # The controller has compiled the pattern, but its Python may be another version.
        except (re.error, RecursionError, OverflowError) as error:
            why = str(error)
        self._refused = self._pattern
        self._warn(f"progressPattern is no longer used: {why}")
        return []

    def _send(self) -> bool:
        reported = [history for history in self._reported.values() if history.has_begun]
        histories = reported or [source.history for source in self._sources.values()]
        ranks = tuple(filter(None, (history.progress() for history in histories)))
        if ranks:
            progress = ReplicaProgress(self._round, masked(ranks))
            self._client.publish("progress", asdict(progress))
        return bool(ranks)
