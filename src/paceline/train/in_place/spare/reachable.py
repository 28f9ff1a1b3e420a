"""Reads and sets the values that the script's variables reach, without running the script's code.

A value has a type, perhaps contents, and children. The label of a child says how to set the child:
`.name` is a variable or an attribute, `[key]` is an item, `/` is the globals of a function, and
`<name>` is a child in which nothing may be set.
"""

from __future__ import annotations

import ctypes
import datetime
import enum
import functools
import gc
import io
import itertools
import logging
import os
import pathlib
import pickle
import random
import sys
import sysconfig
import types
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...resume.loop_source import local_variables

# A value is replaced, is changed in place, cannot be set, or is a text file that is only written.
PLAIN, STATE, FIXED, LOG = range(4)
CLOSED_FILE = "(a closed file)"

_MAX_SET, _MAX_READ = 4096, 1 << 16  # bytes
_MAX_ITEMS, _MAX_KEYS, _MAX_SCALARS = 32, 256, 512
_SAMPLED_ITEMS, _SAMPLED_ELEMENTS = 8, 128
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_VALUES = {pathlib.PosixPath, pathlib.PurePosixPath, datetime.datetime, datetime.timedelta}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_OF_MODULES = frozenset(vars(torch.nn.Module()))
_OF_LOGGERS = ("level", "disabled", "propagate", "handlers", "filters")
_SAME_ON_RANKS = ("_thread", "_abc", "weakref", "torch._C", "torch.distributed", "typing", "re")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_PYTHON_OBJECT_BYTES = type("Empty", (), {}).__basicsize__


class Reading(NamedTuple):
    contents: Any = None
    children: Any = None
    mode: int = FIXED
    is_whole: bool = True
    cost: int = 1  # in the time that a number takes


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return len(value) <= _MAX_ITEMS and all(map(is_plain, value))
    if kind is str or kind is bytes:
        return len(value) <= _MAX_SET
    return kind in _SCALARS or kind in _VALUES or _is_numpy(kind, "generic")


def _is_numpy(kind: type, name: str, module: str = "numpy") -> bool:
    return module in sys.modules and issubclass(kind, attributes(sys.modules[module]).get(name, ()))


@functools.lru_cache(maxsize=1024)
def _dict_getter(kind: type) -> Any:
    """Returns the interpreter's own descriptor. A proxy may have a property of the same name."""
    found = (vars(base).get("__dict__") for base in kind.__mro__)
    native = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((each for each in found if type(each) in native), None)


def attributes(value: Any) -> Any:
    kind: Any = type(value)
    return getter.__get__(value) if (getter := _dict_getter(kind)) else {}


def _named(variables: Any) -> dict[str, Any]:
    return {f".{name}": each for name, each in list(variables.items()) if name[:2] != "__"}


def _label(key: Any, position: int) -> str:
    return f"[{key!r}]" if is_plain(key) else f"<{position}>"


class Reader:
    """Reads one value at a time. It omits the state of the `registered` objects."""

    def __init__(self, registered: list[Any], packages: set[str]) -> None:
        self._packages = packages
        self._handed_over = {id(each) for each in registered if issubclass(type(each), dict)}
        self.devices: set[Any] = set()
        for each in registered:  # the list grows by the submodules
            found = attributes(each)
            if issubclass(type(each), torch.optim.Optimizer):
                self._handed_over.update([id(found["state"]), id(found["param_groups"])])
            elif issubclass(type(each), torch.nn.Module):
                registered.extend(found["_modules"].values())
                unsaved = found["_non_persistent_buffers_set"]
                buffers = [v for name, v in found["_buffers"].items() if name not in unsaved]
                tensors = [v for v in (*found["_parameters"].values(), *buffers) if v is not None]
                self._handed_over.update([id(found["_parameters"]), *map(id, tensors)])
                self.devices.update(tensor.device for tensor in tensors[:1])

    def origin(self, variables: Any) -> str:
        """Returns "script", "known" or "library" for the globals of a module."""
        package, file = str(variables.get("__name__")).split(".")[0], variables.get("__file__")
        if package in self._packages:
            return "script"
        if package in ("paceline", "torch", "numpy") or not isinstance(file, str):
            return "known"
        if "-packages/" in file:
            return "library"
        return "known" if file.startswith(_STANDARD_LIBRARY) else "script"

    def read(self, value: Any) -> Reading:
        if id(value) in self._handed_over:
            return Reading()
        try:
            return self._read(value, type(value))
        except Exception:  # such as a sparse tensor, or a dict that another thread changes
            return Reading(is_whole=False)

    def _read(self, value: Any, kind: Any) -> Reading:
        if issubclass(kind, torch.nn.Module):
            found = {
                f".{name}": each
                for name, each in attributes(value).items()
                if name not in _OF_MODULES or (each and id(each) not in self._handed_over)
            }
            return Reading(children={**found, **self._own_class(kind)}, cost=2)
        if kind is dict and "__name__" in value and "__builtins__" in value:
            return Reading(value.get("__file__"), _named(value))
        if issubclass(kind, (dict, list, tuple, deque, set, frozenset)):
            items = _read_container(value, kind)
            return items._replace(children={**(items.children or {}), **_named(attributes(value))})
        if kind is types.FrameType:
            is_module = value.f_code.co_name == "<module>"
            found = {} if is_module else _named(local_variables(value))
            return Reading(value.f_lineno, {"/": value.f_globals, **found})
        if issubclass(kind, (types.ModuleType, types.FunctionType, type)):
            return self._read_code(value, kind)
        if kind is types.CellType:
            return Reading(children=dict(zip([".cell_contents"], gc.get_referents(value))))
        if issubclass(kind, logging.Logger):
            return Reading(children={f"<{name}>": attributes(value)[name] for name in _OF_LOGGERS})
        if (reading := _read_contents(value, kind)) is not None:
            return reading
        found = {**_named(attributes(value)), **self._own_class(kind)}
        has_only_dict = _dict_getter(kind) and kind.__basicsize__ <= _PYTHON_OBJECT_BYTES
        if has_only_dict or kind is types.SimpleNamespace:
            return Reading(children=found)
        if f"{kind.__module__}.".startswith(tuple(f"{name}." for name in _SAME_ON_RANKS)):
            return Reading(children=found)
        # Slots, the arguments of a `partial`, the variables of a generator, and so on.
        own = {id(attributes(value)), id(kind), *map(id, found.values())}
        hidden = [each for each in gc.get_referents(value)[:_MAX_ITEMS] if id(each) not in own]
        found.update((f"<{at}>", each) for at, each in enumerate(hidden))
        return Reading(children=found, is_whole=kind is types.MethodType)

    def _own_class(self, kind: type) -> dict[str, Any]:
        is_own = self.origin(_globals_of(kind)) == "script"
        return {".__class__": kind} if is_own else {}

    def _read_code(self, value: Any, kind: Any) -> Reading:
        if issubclass(kind, types.ModuleType):
            variables = attributes(value)
            name, found = variables.get("__name__"), {}
        elif kind is types.FunctionType:
            variables, found = value.__globals__, _named(attributes(value))
            name = f"{value.__qualname__}:{value.__code__.co_firstlineno}"
        else:
            variables, name, found = _globals_of(value), value.__qualname__, {}
        if (origin := self.origin(variables)) != "script":
            return Reading(name, found, is_whole=origin == "known")
        if kind is types.FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or ())
            found.update((f"({name})", cell) for name, cell in cells)
            found["<defaults>"] = (value.__defaults__, value.__kwdefaults__)
            found["<wrapped>"] = attributes(value).get("__wrapped__")
        elif issubclass(kind, type):
            members = _named(vars(value)).items()
            found = {k: v for k, v in members if type(v) is not types.MemberDescriptorType}
            found["(bases)"] = value.__bases__
        return Reading(name, {"/": variables, **found})


def _globals_of(kind: type) -> Any:
    return attributes(sys.modules.get(kind.__module__))


def _read_container(value: Any, kind: type) -> Reading:
    """Uses only the methods of the built-in type, because a subclass may load its items."""
    base: Any = next(b for b in (dict, list, tuple, deque, set, frozenset) if issubclass(kind, b))
    size = base.__len__(value)
    some: list[Any]
    if base is dict:
        if size <= _MAX_KEYS:
            items = enumerate(dict.items(value))
            return Reading(children={_label(key, at): each for at, (key, each) in items})
        ends = (dict.items(value), reversed(dict.items(value)))
        some = [each for end in ends for each in itertools.islice(end, _SAMPLED_ITEMS // 2)]
    elif base in (set, frozenset):
        some = list(base.__iter__(value)) if size <= _MAX_SCALARS else [object()]
        if not all(map(is_plain, some)):  # each process has its own order, so a sample is useless
            return Reading(size, is_whole=False)
        return Reading(_checksum(sorted(map(repr, some))), cost=1 + size // 2)
    elif size <= _MAX_ITEMS:
        return Reading(size, {f"[{at}]": each for at, each in enumerate(base.__iter__(value))})
    else:
        count = _SAMPLED_ITEMS if base is deque else _MAX_SCALARS
        some = [base.__getitem__(value, at) for at in _spread(size, count)]
        if _SCALARS.issuperset(map(type, some)) and sum(map(sys.getsizeof, some)) <= _MAX_READ:
            return Reading((size, _checksum(some)), is_whole=size == len(some), cost=len(some) // 4)
        some = [some[at] for at in _spread(len(some), _SAMPLED_ITEMS)]
    return Reading(size, {f"<{at}>": each for at, each in enumerate(some)}, is_whole=False)


def _spread(size: int, count: int) -> list[int]:
    """Returns at most `count` indexes at even distances, with the first and the last index."""
    if size <= count:
        return list(range(size))
    return [at * (size - 1) // (count - 1) for at in range(count)]


def _checksum(values: Any) -> int:
    return zlib.crc32(ascii(values).encode())


def _read_contents(value: Any, kind: Any) -> Reading | None:
    """Reads a value whose contents are not Python objects."""
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return _read_tensor(value.detach())
    if _is_numpy(kind, "ndarray"):
        return _read_array(value)
    if generator := _generator_methods(value):
        return Reading(pickle.dumps(generator[0]()), mode=STATE, cost=20)
    if kind in (str, bytes, bytearray):
        step = len(value) // _MAX_READ + 1
        return Reading((len(value), _checksum(value[::step])), is_whole=step == 1, cost=100)
    if kind in _FILES:
        name = value.name if isinstance(value.name, str) else ""
        if value.closed:
            return Reading(CLOSED_FILE)
        if name and kind is io.TextIOWrapper and not value.readable():
            return Reading((name, value.encoding, value.line_buffering), mode=LOG)
        return Reading(name, is_whole=not value.readable())
    if kind in (torch.device, torch.dtype) or _is_numpy(kind, "dtype"):
        return Reading(str(value))
    if issubclass(kind, enum.Enum):
        return Reading(attributes(value)["_name_"])
    if kind is types.BuiltinFunctionType:
        is_method = not issubclass(type(value.__self__), types.ModuleType)
        return Reading(value.__name__, {"(self)": value.__self__} if is_method else None)
    return None


def _read_tensor(tensor: Any) -> Reading:
    layout = (str(tensor.device), str(tensor.dtype), tuple(tensor.shape), tensor.stride())
    size, storage = tensor.numel() * tensor.element_size(), tensor.untyped_storage()
    # A change of a view would also change the data that it was taken from.
    owns_memory = storage.resizable() and storage.nbytes() == size and tensor.is_contiguous()
    offset = tensor.storage_offset()
    if size > _MAX_READ:
        where = _spread(tensor.numel(), _SAMPLED_ELEMENTS)
        tensor = tensor.take(torch.tensor(where, device=tensor.device))
    tensor = tensor.cpu().contiguous()
    data = ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())
    return _of_bytes((*layout, offset), data, size, owns_memory)


def _read_array(value: Any) -> Reading:
    numpy = sys.modules["numpy"]
    array = base = numpy.ndarray.view(value, numpy.ndarray)
    while issubclass(type(base.base), numpy.ndarray):
        base = base.base
    layout = (array.dtype.str, array.shape, array.strides, array.ctypes.data - base.ctypes.data)
    if file := attributes(base).get("filename"):  # reading a mapped file may take long
        return Reading((layout, os.fspath(file), base.offset), cost=10)
    is_large = array.nbytes > _MAX_READ or array.dtype.hasobject
    some = array.flat[_spread(array.size, _SAMPLED_ELEMENTS)] if is_large else array
    if array.dtype.hasobject:
        return Reading(layout, {"<items>": some.tolist()}, is_whole=False, cost=20)
    owns_memory = type(value) is numpy.ndarray and value.flags.owndata and value.flags.carray
    return _of_bytes(layout, some.tobytes(), array.nbytes, owns_memory)


def _of_bytes(layout: Any, data: bytes, size: int, owns_memory: bool) -> Reading:
    if owns_memory and 0 < size <= _MAX_SET:
        return Reading((layout, data), mode=STATE, cost=10 + size // 128)
    cost = 20 + len(data) // 2048
    return Reading((layout, zlib.crc32(data)), is_whole=size == len(data), cost=cost)


def _generator_methods(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """Returns the functions that get and set the state of a random generator."""
    kind = type(value)
    if kind is torch.Generator:
        return (
            lambda: bytes(value.get_state().tolist()),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    if kind is random.Random:
        return value.getstate, value.setstate
    if _is_numpy(kind, "Generator", "numpy.random"):
        return value.bit_generator.__getstate__, value.bit_generator.__setstate__
    if _is_numpy(kind, "RandomState", "numpy.random"):
        return value.__getstate__, value.__setstate__
    return None


def state_setter(value: Any, old: Any, new: Any) -> Callable[[], Any] | None:
    """Returns a function that gives a value of the mode STATE the contents `new`."""
    if generator := _generator_methods(value):
        return functools.partial(generator[1], pickle.loads(new))
    if old[0] != new[0]:
        return None
    if not isinstance(value, torch.Tensor):
        return lambda: ctypes.memmove(value.ctypes.data, new[1], len(new[1]))
    source = torch.frombuffer(bytearray(new[1]), dtype=value.dtype).view(value.shape)

    def copy() -> None:
        with torch.inference_mode(value.is_inference()):
            value.detach().copy_(source)

    return copy


def log_setter(owner: Any, label: str, log: Any, wanted: Any) -> Callable[[], Any] | None:
    """Returns a function that makes a child of `owner`, which is now `log`, append to a file."""
    name, encoding, is_line_buffered = wanted
    if not os.access(name, os.W_OK):
        return None
    file = open(name, "a", 1 if is_line_buffered else -1, encoding)  # noqa: SIM115
    if log is None:
        return child_setter(owner, label, file)

    def redirect() -> None:  # other values may refer to the same object
        log.flush()
        with file:
            os.dup2(file.fileno(), log.fileno(), inheritable=False)
        log.buffer.raw.name = name

    return redirect


def child_setter(owner: Any, label: str, value: Any) -> Callable[[], Any] | None:
    """Returns a function that replaces a child of `owner`, or adds a variable or an attribute."""
    kind, name, call = type(owner), label[1:], functools.partial
    if label[0] == "[" and issubclass(kind, list):
        return call(list.__setitem__, owner, int(name[:-1]), value)
    if label[0] == "[" and issubclass(kind, dict):
        keys = [key for key in dict.keys(owner) if _label(key, 0) == label]
        return call(dict.__setitem__, owner, keys[0], value) if keys else None
    if label[0] != ".":
        return None
    if kind is types.FrameType:
        return call(_set_local, owner, name, value)
    if kind is types.CellType:
        return call(setattr, owner, name, value)
    if issubclass(kind, type):
        return call(type.__setattr__, owner, name, value)
    return call(dict.__setitem__, owner if kind is dict else attributes(owner), name, value)


def _set_local(frame: types.FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # until then, `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        local_variables(frame)  # empties the copy, which would keep tensors alive
