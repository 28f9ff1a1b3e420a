"""Tracks values that imports make and that must differ in each process, such as seeds and ids.

Forks would all have the same. So each is either made again in the fork, or its import is refused.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from .libraries import namespace
from .side_effects import is_called_by_pinning

_SOURCES = (("os", "urandom"), ("random", "_urandom"), ("uuid", "uuid1"))
# Modules whose draw is made again by `renew`, or is known to reach no result.
_UNDERSTOOD = (
    *("multiprocessing.process", "numpy.random", "transformers.utils.hub"),
    "torch.distributed.nn.jit.instantiator",
    "torch.distributed._composable",  # names of attributes
    "scipy.stats",  # examples in docstrings
)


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
