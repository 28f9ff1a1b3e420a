"""Decides whether this process may be forked, forks it, and renews what forks must not share.

Imports make values that must differ in each process, such as seeds and ids. Each such value is
either made again in the fork, or its import is refused.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from .libraries import namespace
from .side_effects import is_called_by_pinning

_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/accel", "/dev/neuron")
_THREAD_EXIT_SECONDS = 0.05
_SOURCES = (("os", "urandom"), ("random", "_urandom"), ("uuid", "uuid1"))
# Modules whose draw is made again by `renew`, or is known to reach no result.
_UNDERSTOOD = (
    *("multiprocessing.process", "numpy.random", "transformers.utils.hub"),
    "torch.distributed.nn.jit.instantiator",
    "torch.distributed._composable",  # names of attributes
    "scipy.stats",  # examples in docstrings
)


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


class UniqueValues:
    def __init__(self, importing: Callable[[], str]) -> None:
        self.problem: str | None = None
        self._importing = importing
        self._generators: list[Any] = []
        self._pid_askers: set[str] = set()
        self._pids: list[tuple[dict[str, Any], str]] = []
        self._replaced: dict[tuple[str, str], tuple[object, object, object]] = {}

    def watch(self) -> None:
        """Wraps the sources of such values. Call it again whenever their modules may be new."""
        for module, name in _SOURCES:
            self._wrap(sys.modules.get(module), name, lambda *_, **__: self.note("a random value"))
        self._wrap(os, "getpid", lambda: self._pid_askers.add(self._importing()))
        self._wrap(namespace(sys.modules.get("random")).get("Random"), "seed", self._seeded)

    def unwatch(self, modules: Mapping[str, object]) -> dict[int, object]:
        """Returns each original by the id of its wrapper, which `modules` may have kept."""
        originals = {}
        for (_, name), (owner, original, wrapper) in self._replaced.items():
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)
            originals[id(wrapper)] = original
        pid = os.getpid()
        for asker in self._pid_askers:
            known = namespace(modules.get(asker))
            self._pids += [(known, k) for k, v in known.items() if type(v) is int and v == pid]
        self._pid_askers.clear()
        self._replaced = {}
        return originals

    def is_wrapper(self, value: object) -> bool:
        return any(value is wrapper for _, _, wrapper in self._replaced.values())

    def note(self, what: str) -> None:
        if not (module := self._importing()).startswith(_UNDERSTOOD):
            self.problem = self.problem or f"{module} makes {what}, which all rounds would share"

    def renew(self) -> None:
        """Makes the values again in a fork, before modules are hidden. `random` reseeds itself."""
        for generator in self._generators:
            generator.seed()
        for known, name in self._pids:
            known[name] = os.getpid()
        if "seed" in (numpy := namespace(sys.modules.get("numpy.random"))):
            numpy["seed"]()
        if "default_generator" in (torch := namespace(sys.modules.get("torch"))):
            torch["default_generator"].seed()
        if "multiprocessing.process" in sys.modules:
            sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
        if "SESSION_ID" in (hub := namespace(sys.modules.get("transformers.utils.hub"))):
            hub["SESSION_ID"] = sys.modules["uuid"].uuid4().hex
        templates = namespace(sys.modules.get("torch.distributed.nn.jit.instantiator"))
        if "_TEMP_DIR" in templates:  # a rank would remove it at its exit, and later ones need it
            templates["_TEMP_DIR"]._finalizer.detach()
        if "_startTime" in (logging := namespace(sys.modules.get("logging"))):
            in_ns = isinstance(logging["_startTime"], int)
            logging["_startTime"] = time.time_ns() if in_ns else time.time()

    def _seeded(self, generator: object, a: object = None, *_: object, **__: object) -> None:
        self._generators = [each for each in self._generators if each is not generator]
        if a is None:
            self._generators.append(generator)

    def _wrap(self, owner: Any, name: str, before: Callable[..., object]) -> None:
        original = vars(owner).get(name) if owner is not None else None
        if original is None or (owner.__name__, name) in self._replaced:
            return

        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self._replaced and not is_called_by_pinning():
                before(*arguments, **options)
            return original(*arguments, **options)

        self._replaced[owner.__name__, name] = owner, original, wrapper
        setattr(owner, name, wrapper)
