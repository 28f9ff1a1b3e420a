"""Reports this rank's progress to the supervisor, seldom enough to cost nothing."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import shards, supervisor_client
from .objects import dtensor

_STEP_SECONDS = 0.05
_METRICS_SECONDS = 1.0  # reading a tensor waits for its device


class _Stopwatch:
    """Times one step up to its last gradient, which is where a rank starts to wait for others."""

    def __init__(self, parameter: Any) -> None:
        self._gpu = parameter.device if parameter.is_cuda else None
        self._began, self._ended = self._now(), None
        self._hook = parameter.register_post_accumulate_grad_hook(self._note)

    def stop(self) -> None:
        self._hook.remove()

    def seconds(self) -> float | None:
        if self._ended is None or (self._gpu and not self._ended.query()):
            return None
        if self._gpu:
            return float(self._began.elapsed_time(self._ended)) / 1000
        return float(self._ended - self._began)

    def _note(self, _: object) -> None:
        self._ended = self._now()

    def _now(self) -> Any:
        if not self._gpu:
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event


class Progress:
    def __init__(self, resumed: int, parameters: Iterable[Any] = ()) -> None:
        self._has_supervisor = supervisor_client.is_available()
        self._told = self._measured = -math.inf
        self._metrics: dict[str, Any] = {}
        self._stopwatch: _Stopwatch | None = None
        first = next((each for each in parameters if each.requires_grad), None)
        # Ranks that shard a model also wait for each other all through a step.
        self._first = None if dtensor.is_sharded(first) else first
        shards.script_reports_progress = True
        supervisor_client.tell("progress", resumed=resumed)

    def note(
        self, step: int, total: int | None, metrics: Mapping[str, Any], *, now: bool = False
    ) -> None:
        if not self._has_supervisor:
            return
        if self._stopwatch:
            self._stopwatch.stop()
        for name, value in metrics.items():
            self._metrics[name] = value.detach() if isinstance(value, torch.Tensor) else value
        moment, more = time.monotonic(), {}
        if now or moment - self._measured >= _METRICS_SECONDS:
            self._measured, more = moment, {"metrics": _numbers(self._metrics)}
            if self._stopwatch and (busy := self._stopwatch.seconds()) is not None:
                more["busy"] = busy  # type: ignore[assignment]
            self._stopwatch = None if now or self._first is None else _Stopwatch(self._first)
        if more or moment - self._told >= _STEP_SECONDS:
            self._told = moment
            supervisor_client.tell("progress", step=step, total=total, **more)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    found = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            # Reading a sharded value may need all ranks, and they report at different steps.
            found[name] = float(value.to_local() if dtensor.is_sharded(value) else value)
    return found
