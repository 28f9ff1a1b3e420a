"""Decides whether this process may be forked, and forks it."""

from __future__ import annotations

import os
import stat
import sys
import time

_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/accel", "/dev/neuron")
_THREAD_EXIT_SECONDS = 0.05


def descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/dev/fd")]


def holds_socket(ours: int) -> bool:
    for fd in descriptors():
        try:
            if fd != ours and stat.S_ISSOCK(os.fstat(fd).st_mode):
                return True
        except OSError:
            continue
    return False


def holds_gpu_memory() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized())


def why_unforkable(channel: int) -> str | None:
    """Says why a fork of this process would not be safe, or returns None."""
    for fd in descriptors():
        if os.path.realpath(f"/proc/self/fd/{fd}").startswith(_DEVICES):
            return "an import opened an accelerator"
    if holds_socket(channel):
        return "an import opened a socket"
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return "an import started a thread" if _keeps_threads() else None
    return "an import started a process"


def _keeps_threads() -> bool:
    def several() -> bool:
        return len(os.listdir("/proc/self/task")) > 1

    if not several():
        return False
    # Pools that know about fork, such as OpenBLAS's, shut down for it. Only the others matter.
    os.waitpid(fork() or os._exit(0), 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while several() and time.monotonic() < deadline:
        time.sleep(0.001)
    return several()


def fork() -> int:
    warnings = sys.modules.get("warnings")
    if warnings is None:
        return os.fork()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # newer Pythons warn of threads, which we check ourselves
        return os.fork()
