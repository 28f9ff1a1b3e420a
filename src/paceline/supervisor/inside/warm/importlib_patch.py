"""Hooks into the import system, without showing in tracebacks."""

from __future__ import annotations

import _frozen_importlib
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

machinery: Any = _frozen_importlib
# The functions by which we pass on somebody else's call, such as one of `open`.
_PASSING_ON = ("__call__", "_open", "_open_code", "call")


def replace_in_importlib(name: str, function: Callable[..., Any]) -> None:
    """Replaces a function of importlib, since a finder is not told when an import ends."""
    assert isinstance(function, FunctionType)
    # Under this file name, tracebacks and warnings pass over the frame as over importlib's own.
    file = machinery._gcd_import.__code__.co_filename
    function.__code__ = function.__code__.replace(co_filename=file)
    setattr(machinery, name, function)


def is_called_by_pinning() -> bool:
    """Says whether our caller was called by the hooks that pin the job's code, not by an import."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in _PASSING_ON and frame.f_back:
        if not str(frame.f_globals.get("__package__")).startswith("_paceline"):
            break
        frame = frame.f_back
    return "/pinned-code/" in frame.f_code.co_filename
