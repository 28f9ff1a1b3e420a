"""Notices when an attribute of a library's module or class is replaced."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from .libraries import FRAMEWORKS, namespace, package_of

# These decide only how something is shown, and training scripts often replace them.
_IGNORED = {
    *("builtins.print", "warnings.showwarning", "warnings.formatwarning"),
    *("sys.excepthook", "sys.displayhook", "threading.excepthook", "logging._loggerClass"),
    "inspect.getfile",  # PyTorch extends it to the classes of its own archives
    "torch.Storage",  # it follows the default dtype, which has a check of its own
    # PyTorch's compiler itself sets these while it traces.
    *("torch.fx.experimental.recording.NEST", "torch.fx.traceback.current_meta"),
    "torch.fx.graph_module._forward_from_src",
}
# Lightning's logging, and the tools that build packages, are patched by their own users.
_IGNORED_MODULES = ("lightning_utilities.core.rank_zero", "distutils", "setuptools")
_ABSENT = object()
_HEAP_TYPE = 1 << 9  # other classes cannot be changed


def _version_reader() -> Callable[[dict[str, Any]], Any] | None:
    """Returns a reader of a dict's version, which exists up to Python 3.13 (PEP 509).

    Reading that is many times faster than comparing, and it makes a fork copy no pages.
    """
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        return None
    try:
        simple: Any = __import__("_ctypes")._SimpleCData
    except ImportError:
        return None
    number = type(simple)("Version", (simple,), {"_type_": "Q"})
    offset = object.__basicsize__ + tuple.__itemsize__

    def view(mapping: dict[str, Any]) -> Any:
        return number.from_address(id(mapping) + offset)

    probe = {"key": 1}
    before = view(probe).value
    probe["key"] = 2
    return view if view(probe).value != before else None


_view_version = _version_reader()


class Namespace:
    """The attributes of one module or class, and what they were when last looked at."""

    __slots__ = ("attributes", "copy", "module", "name", "owner")

    def __init__(self, name: str, owner: object, attributes: dict[str, Any]) -> None:
        self.name, self.owner, self.attributes = name, owner, attributes
        self.module = name.rpartition(".")[0] if isinstance(owner, type) else name
        self.copy = attributes.copy()

    def assign(self, key: str, value: object) -> None:
        if isinstance(self.owner, type):
            type.__setattr__(self.owner, key, value)
        else:
            self.attributes[key] = value
        self.copy[key] = value

    def patches(self) -> Iterator[Patch]:
        before, self.copy = self.copy, self.attributes.copy()
        for key, old in before.items():
            new = self.copy.get(key, _ABSENT)
            if new is not old and self._counts(key, old, new):
                yield Patch(self, key, old, new)

    def _counts(self, key: str, old: object, new: object) -> bool:
        """Decides whether a change is a patch. A library often changes its private variables."""
        if not isinstance(key, str) or key == "__getattr__" or f"{self.name}.{key}" in _IGNORED:
            return False
        if self._is_librarys_own(old, new) or self.name.startswith(_IGNORED_MODULES):
            return False
        if issubclass(type(old), ModuleType):
            return new is not _ABSENT  # a submodule that is hidden
        if callable(old) or issubclass(type(old), (property, classmethod, staticmethod)):
            return True
        is_module = not isinstance(self.owner, type) and self.name != "sys"
        return is_module and old is not None and "._" not in f".{self.name}.{key}"

    def _is_librarys_own(self, old: object, new: object) -> bool:
        """Recognizes a library's own wrapper, such as PyTorch's around an optimizer's `step`."""
        # These only watch the process group and `torch.save`, which no import uses.
        makers = (e.__globals__.get("__name__", "") for e in (old, new) if type(e) is FunctionType)
        if any(each.startswith("paceline.train.in_place.") for each in makers):
            return True
        if type(new) is not FunctionType or not callable(old):
            return False
        maker = package_of(new.__globals__.get("__name__", ""))
        # Lightning wraps `torch.compile` in this way, and the compiler wraps a function of FX.
        wraps = maker in FRAMEWORKS and vars(new).get("__wrapped__") is old
        return wraps or (bool(new.__closure__) and maker == package_of(self.name))


class Patch:
    def __init__(self, space: Namespace, key: str, old: object, new: object) -> None:
        self.space, self.key, self.old, self.new = space, key, old, new
        self.name = f"{space.name}.{key}"

    @property
    def deletes(self) -> bool:
        return self.new is _ABSENT

    def is_undone(self) -> bool:
        return self.space.attributes.get(self.key, _ABSENT) is self.old


class PatchDetector:
    def __init__(self) -> None:
        self._batches: list[_Batch] = []
        self._watched: set[int] = set()

    def add(self, modules: Mapping[str, object]) -> None:
        spaces: list[Namespace] = []
        for name, module in modules.items():
            spaces += _spaces(name, module, self._watched)
        for start in range(0, len(spaces), _Batch.SIZE):
            self._batches.append(_Batch(spaces[start : start + _Batch.SIZE]))

    def patches(self) -> list[Patch]:
        """Returns the patches that were made since the last call."""
        changed = [space for batch in self._batches for space in batch.changed()]
        return [patch for space in changed for patch in space.patches()]


class _Batch:
    SIZE = 128

    def __init__(self, spaces: list[Namespace]) -> None:
        self._spaces = spaces
        self._views = [_view_version(each.attributes) for each in spaces] if _view_version else []
        self._versions = b"".join(self._views)

    def changed(self) -> list[Namespace]:
        if not self._views:
            return self._spaces
        before, self._versions = self._versions, b"".join(self._views)
        if before == self._versions:
            return []
        old, new = (memoryview(each).cast("Q") for each in (before, self._versions))
        return [space for at, space in enumerate(self._spaces) if old[at] != new[at]]


def _spaces(name: str, module: object, watched: set[int]) -> Iterator[Namespace]:
    """Yields the namespaces of a module, and of the public classes that it defines."""
    attributes = namespace(module)
    if id(attributes) in watched or type(attributes) is not dict or not attributes:
        return
    if name in ("__main__", "__mp_main__") or "_frozen_importlib" in name or "_bootstrap" in name:
        return
    watched.add(id(attributes))
    yield Namespace(name, module, attributes)
    for key, value in list(attributes.items()) if "._" not in name else ():
        if issubclass(type(value), type) and key[:1] != "_" and value.__flags__ & _HEAP_TYPE:
            (own,) = gc.get_referents(type.__dict__["__dict__"].__get__(value))
            if own.get("__module__") == name and id(own) not in watched:
                watched.add(id(own))
                yield Namespace(f"{name}.{key}", value, own)
