"""One import made ahead of time, with all that it depended on and all that it changed."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
from typing import Any

from . import libraries, shared, variables

_SIGNALS = sorted(_signal.valid_signals())
_SCAN_BYTES = 1 << 22


class Stage:
    def __init__(self, name: str, given: variables.Changes) -> None:
        """Imports `name`, and lets whatever that raises escape."""
        self.name = name
        self.given = given
        env, loaded, path = variables.snapshot(), set(sys.modules), list(sys.path)
        handlers, mapped = signal_handlers(), _mapped_libraries()
        before = shared.snapshot()
        with variables.Reads() as reads:
            __import__(name)
        after = shared.snapshot()
        self.changes = shared.changed(before, after)
        self.root_logger = (before, after) if shared.ROOT_LOGGER in self.changes else None
        self.modules = {k: v for k, v in list(sys.modules.items()) if k not in loaded}
        self.bulk = reads.bulk
        names = set(env) if reads.bulk and self._keeps_copy(env) else set()
        self.reads = {name: env.get(name) for name in names | reads.names}
        self.writes = variables.difference(env, variables.snapshot())
        self.handlers = {n: h for n, h in signal_handlers().items() if h != handlers[n]}
        self.path = [(at == 0, entry) for at, entry in enumerate(sys.path) if entry not in path]
        self.native = sorted(
            file
            for file in _mapped_libraries() - mapped
            | {f for f in self.files() if f.endswith(".so")}
            if not libraries.is_standard(file)
        )

    def files(self) -> list[str]:
        found = (libraries.namespace(module).get("__spec__") for module in self.modules.values())
        return [
            spec.origin
            for spec in found
            if spec and getattr(spec, "has_location", False) and spec.name != "__main__"
        ]

    def objection(self, env: dict[str, str], given: variables.Changes) -> str | None:
        """Why importing this now, with these variables, might not give what we have loaded."""
        for name, value in self.reads.items():
            if env.get(name) != value:
                return f"{name} has changed since it was imported"
        for name in variables.difference(self.given, given):
            if self.bulk or self._native_code_knows(name):
                return f"{name} has changed since it was imported"
        return None

    def _keeps_copy(self, env: dict[str, str]) -> bool:
        return any(
            type(value) is dict and len(value) >= len(env) and env.keys() <= value.keys()
            for module in self.modules.values()
            for value in list(libraries.namespace(module).values())
        )

    def _native_code_knows(self, name: str) -> bool:
        """C code reads variables unseen, and may build names from a prefix: look for that."""
        if self.native and sys.platform != "linux":
            return True
        needle = os.fsencode("".join(name.partition("_")[:2]))
        return any(_contains(file, needle) for file in self.native)


def signal_handlers() -> dict[int, Any]:
    return {number: _signal.getsignal(number) for number in _SIGNALS}


def set_signal_handlers(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        _signal.signal(number, _signal.SIG_DFL if handler is None else handler)


def _mapped_libraries() -> set[str]:
    if sys.platform != "linux":
        return set()
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if b" r-xp " in line and b"/" in line]
    return {os.fsdecode(line[line.index(b"/") : -1]) for line in lines}


def _contains(file: str, needle: bytes) -> bool:
    try:
        with open(file, "rb") as content:
            overlap = b""
            while chunk := content.read(_SCAN_BYTES):
                if needle in overlap + chunk:
                    return True
                overlap = chunk[-len(needle) :]
    except OSError:
        return True
    return False
