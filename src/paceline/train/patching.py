"""Replaces methods of a trainer's own objects, where its callbacks offer no hook."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any


class MethodPatch:
    """Sends calls of the method `name` to `handler`, with the original method first."""

    def __init__(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        if not hasattr(owner, name):
            raise RuntimeError(
                f"{type(owner).__name__} has no {name}, so paceline.train cannot resume this "
                "version of the framework exactly; the manual names the tested versions"
            )
        self._owner, self._name, self._handler = owner, name, handler
        self._earlier = vars(owner).get(name)
        self._original = self._earlier or partial(getattr(type(owner), name), owner)
        setattr(owner, name, self)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._handler(self._original, *arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy of the owner the original method."""
        return partial, (self._original,)

    def end(self) -> None:
        if vars(self._owner).get(self._name) is self:
            delattr(self._owner, self._name)
            if self._earlier:
                setattr(self._owner, self._name, self._earlier)


@contextlib.contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of `owner` only inside the block."""
    earlier = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(earlier)
