"""Wraps a real controller or operator, so that it can die at a chosen point or misread the time.

`chaos.wrapper` copies this file into a directory on that process's PYTHONPATH, and controls it
through the files beside it. It changes nothing in any other Python process.
"""

import contextlib
import functools
import json
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def _failpoint(point: str) -> None:
    """Kills this process when the failpoint's file allows no more passes."""
    path = _HERE / f"failpoint-{point}"
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("r+") as file:
        if passes := int(file.read()):
            file.seek(0)
            file.write(str(passes - 1))
        else:
            path.rename(_HERE / "triggered")
            os.kill(os.getpid(), signal.SIGKILL)


def _summary(status: Any) -> object:
    """Returns the part of a status whose changes supervisors must be told about."""
    return status.round, status.counts, status.final, bool(status.group and status.group.ending)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(real, *args, **options))


def _then_failpoint(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
    result = real(*args, **options)
    _failpoint("between-actions")
    return result


async def _then_failpoint_for_pod(real: Callable[..., Any], *args: Any, **options: Any) -> Any:
    made = await real(*args, **options)
    if args[1].kind == "Pod":
        _failpoint("between-actions")
    return made


def _decide(real: Callable[..., Any], plan: Any, status: Any, *rest: Any, **more: Any) -> Any:
    decision = real(plan, status, *rest, **more)
    if _summary(decision.status) != _summary(status):
        _failpoint("before-storing")
    return decision


@functools.cache
def _record_leader(pid: int) -> None:
    draft = _HERE / "leader.new"
    draft.write_text(json.dumps({"pid": pid, "pids": os.readlink("/proc/self/ns/pid")}))
    draft.rename(_HERE / "leader")


def _wrap_controller(*, on_cluster: bool) -> None:
    with (_HERE / "clock").open("r+b") as file:
        # The offset that is wanted, and the one with which orders were last sent.
        clock = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
    true_time = time.time
    time.time = lambda: true_time() + clock[0]
    summaries: dict[str, object] = {}

    def send_orders(real: Callable[..., Any], server: object, holder: Any, *rest: Any) -> Any:
        """Both back ends do this first, once a status is stored."""
        _record_leader(os.getpid())
        clock[1] = clock[0]
        name, summary = holder.job.name, _summary(holder.status)
        if summaries.setdefault(name, summary) != summary:
            summaries[name] = summary
            _failpoint("before-acting")
        return real(server, holder, *rest)

    import paceline.lifecycle

    _wrap(paceline.lifecycle, "decide", _decide)  # before any loop has imported that name
    from paceline.controller.supervisors.server import SupervisorServer

    _wrap(SupervisorServer, "send_orders", send_orders)
    if on_cluster:
        from paceline.kube.api import Api

        _wrap(Api, "create", _then_failpoint_for_pod)
    else:
        from paceline.backends.local.processes import Processes
        from paceline.backends.local.runtime import ProcessRuntime

        _wrap(Processes, "start", _then_failpoint)
        _wrap(ProcessRuntime, "_apply", _then_failpoint)


def _restart_after_kills() -> None:
    """Returns in a new child after each kill. The kubelet would wait longer and longer."""
    while child := os.fork():
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            os._exit(abs(code))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


if "paceline.backends.standalone" in sys.orig_argv or sys.orig_argv[2:3] == ["operator"]:
    _wrap_controller(on_cluster="operator" in sys.orig_argv)
    if os.getpid() == 1:
        _restart_after_kills()
    while (_HERE / "blocked").exists():
        time.sleep(0.02)
