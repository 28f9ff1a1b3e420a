"""Tells installed libraries, which may be kept loaded, from the user's code, which may not."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_STDLIB = os.path.dirname(os.__file__) + os.sep
_STDLIB_FOLDERS = (_STDLIB, *(entry + os.sep for entry in sys.path if "lib-dynload" in entry))


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or is_standard(path)


def is_standard(path: str) -> bool:
    return path.startswith(_STDLIB_FOLDERS) and "-packages/" not in path


def namespace(module: object) -> dict[str, Any]:
    """A module's globals, without waking one that loads itself when first touched."""
    try:
        found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return found


def find(top_level: str) -> ModuleSpec | None:
    """What importing this name would load now, whatever is loaded already."""
    for finder in sys.meta_path:
        spec = finder.find_spec(top_level, None) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


def is_library(name: str) -> bool:
    top_level = name.partition(".")[0]
    spec = namespace(sys.modules.get(top_level)).get("__spec__") or find(top_level)
    if spec is None or top_level == "__main__":
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return bool(places) and all(is_installed(place) for place in places)
