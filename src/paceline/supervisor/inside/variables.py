"""Watching and changing the environment of this process."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Optional

Changes = dict[str, Optional[str]]


def snapshot() -> dict[str, str]:
    return dict(os.environ)


def difference(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Changes:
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
