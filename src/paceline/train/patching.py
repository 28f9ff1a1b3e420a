"""Replaces methods of a trainer's own objects, where its callbacks offer no hook."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

Method = Callable[..., Any]


class Patches(contextlib.ExitStack):
    """The methods that are replaced until `close`."""

    def add(self, owner: Any, name: str, handler: Method) -> None:
        """Sends calls of the method `name` to `handler`, with the original method first."""
        if not hasattr(owner, name):
            raise RuntimeError(
                f"{type(owner).__name__} has no {name}, so paceline.train cannot resume this "
                "version of the framework exactly; the manual names the tested versions"
            )
        earlier = vars(owner).get(name)
        patch = _Patch(handler, earlier or partial(getattr(type(owner), name), owner))
        setattr(owner, name, patch)

        @self.callback
        def end() -> None:
            if vars(owner).get(name) is patch:
                delattr(owner, name)
                if earlier:
                    setattr(owner, name, earlier)


class _Patch(partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy of the owner the original method."""
        return partial, self.args[-1:]


@contextlib.contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of `owner` only inside the block."""
    earlier = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(earlier)
