"""Watches and changes the environment of this process."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Optional

Changes = dict[str, Optional[str]]
_decoded: tuple[dict[bytes, bytes], dict[str, str]] = ({}, {})


def snapshot() -> dict[str, str]:
    global _decoded
    raw = vars(os.environ).get("_data")
    # Decoding is slow, and this is called for each import.
    if raw is None:
        return dict(os.environ)
    if raw != _decoded[0]:
        _decoded = dict(raw), {os.fsdecode(k): os.fsdecode(v) for k, v in list(raw.items())}
    return dict(_decoded[1])


def difference(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Changes:
    if old == new:
        return {}
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def apply(changes: Mapping[str, str | None], target: Any = os.environ) -> None:
    for name, value in changes.items():
        if value is None:
            target.pop(name, None)
        else:
            target[name] = value


class Reads:
    """While entered, notes which variables are asked for by name, and whether all were listed."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.bulk = False

    def take(self) -> tuple[set[str], bool]:
        """Returns what has been read since the last call."""
        taken = self.names, self.bulk
        self.names, self.bulk = set(), False
        return taken

    def __enter__(self) -> Reads:
        reads = self
        plain: Any = type(os.environ)
        # Copying the environment asks for each name in listed order, which is no sign of interest.
        listed: list[Any] = []

        class Watched(plain):  # type: ignore[misc]
            def __iter__(self) -> Iterator[Any]:
                reads.bulk = True
                names = list(super().__iter__())
                listed[:] = reversed(names)
                return iter(names)

            def __getitem__(self, name: Any) -> Any:
                if listed and listed[-1] == name:
                    listed.pop()
                elif isinstance(name, (str, bytes)):
                    reads.names.add(os.fsdecode(name))
                return super().__getitem__(name)

        self._restore = [(view, plain) for view in (os.environ, os.environb)]
        for view, _ in self._restore:
            view.__class__ = Watched
        return self

    def __exit__(self, *_: object) -> None:
        for view, plain in self._restore:
            view.__class__ = plain
