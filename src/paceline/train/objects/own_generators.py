"""Saves the random generators that a data set, a transform, a collator or a model has for itself.

The count of passes of a stream is saved with them, because a stream often seeds itself from it.
"""

from __future__ import annotations

import contextlib
import pickle
import random
import re
import types
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from .dtensor import KeyPath

Saved = dict[KeyPath, bytes]
_MAX_DEPTH, _MAX_ITEMS, _MAX_LEVEL = 7, 64, 10_000
_GLOBALS = "<globals>"
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_PASSES = re.compile(r"_*(cur(rent)?_)?(epoch|pass|cycle)(_?(idx|index|count|counter|id))?")
_SKIPPED = {"trainer", "_trainer", "_iterator", "_parameters", "_buffers"}


def find(roots: Mapping[Any, Any]) -> list[KeyPath]:
    """Returns the path to each generator. It does not search a collection that may hold samples."""
    found, seen = [], dict[int, Any]()  # the values keep their ids from being reused
    level: list[tuple[KeyPath, Any]] = [((name,), value) for name, value in roots.items()]
    for _ in range(_MAX_DEPTH):
        level, holders = [], level[:_MAX_LEVEL]
        for path, holder in holders:
            if _is_generator(holder):
                found.append(path)
            elif id(holder) not in seen and (members := _members(holder)):
                seen[id(holder)] = holder
                level += [((*path, key), value) for key, value in members.items()]
                found += [(*path, name) for name in _pass_counts(holder)]
    return found


def capture(roots: Mapping[Any, Any], paths: list[KeyPath] | None = None) -> Saved:
    """Saves a shared generator only under the first root that has it."""
    saved, seen = {}, {id(torch.default_generator)}
    paths = find(roots) if paths is None else [each for each in paths if each[0] in roots]
    for path in sorted(paths, key=lambda each: [*roots].index(each[0])):
        with contextlib.suppress(LookupError):
            value = _holder(roots, path)[path[-1]]
            if type(value) is int or id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, torch.Generator):
                    value = [str(value.device), *value.get_state().tolist()]
                saved[path] = pickle.dumps(value)
    return saved


def restore(roots: Mapping[Any, Any], saved: Saved) -> Saved:
    """Returns the generators whose holder does not exist yet."""
    missing = {}
    for path, data in saved.items():
        try:
            holder = _holder(roots, path)
        except LookupError:
            missing[path] = data
            continue
        holder[path[-1]] = _with_state(holder.get(path[-1]), pickle.loads(data))
    return missing


def _with_state(generator: Any, saved: Any) -> Any:
    """Changes the generator in place, as others may share it. A lazy holder has none yet."""
    if type(saved) is list:
        generator = (
            generator if isinstance(generator, torch.Generator) else torch.Generator(saved[0])
        )
        generator.set_state(torch.tensor(saved[1:], dtype=torch.uint8, device="cpu"))
    elif type(generator) is not type(saved) or type(saved) is int:
        return saved
    elif isinstance(saved, random.Random):
        generator.setstate(saved.getstate())
    elif hasattr(saved, "bit_generator"):
        generator.bit_generator.state = saved.bit_generator.state
    else:
        generator.set_state(saved.get_state(legacy=False))
    return generator


def _is_generator(value: Any) -> bool:
    kind = type(value)
    if str(kind.__module__).startswith("numpy.random"):
        return kind.__name__ in ("Generator", "RandomState")
    return kind in (random.Random, torch.Generator)


def _pass_counts(holder: Any) -> Iterator[str]:
    if issubclass(type(holder), IterableDataset) and not hasattr(type(holder), "set_epoch"):
        yield from (k for k, v in vars(holder).items() if type(v) is int and _PASSES.fullmatch(k))


def _own_items(holder: Any) -> Any:
    """Returns the dict through which the holder's members can be set, or else a copy."""
    kind = type(holder)
    if issubclass(kind, dict):
        return holder
    if kind in (list, tuple):
        return dict(enumerate(holder))
    if kind in (types.MethodType, partial):
        names = ("__self__", "func", "args", "keywords")
        return {name: getattr(holder, name) for name in names if hasattr(holder, name)}
    is_opaque = issubclass(kind, (type, types.ModuleType, torch.Tensor))
    return {} if is_opaque or not kind.__dictoffset__ else vars(holder)


def _globals(holder: Any) -> dict[str, Any]:
    """Returns the generators that the holder's code uses as global variables."""
    functions = [holder, *(getattr(type(holder), name, None) for name in _METHODS)]
    return {
        name: each.__globals__[name]
        for each in functions
        if type(each) is types.FunctionType
        for name in each.__code__.co_names
        if _is_generator(each.__globals__.get(name))
    }


def _members(holder: Any) -> dict[Any, Any]:
    is_collection = type(holder) in (list, tuple) or issubclass(type(holder), dict)
    if is_collection and len(holder) > _MAX_ITEMS:
        return {}
    found = {
        key: value
        for key, value in list(dict.items(_own_items(holder)))
        if type(key) in (str, int) and key not in _SKIPPED
    }
    return {**found, _GLOBALS: used} if not is_collection and (used := _globals(holder)) else found


def _holder(roots: Mapping[Any, Any], path: KeyPath) -> Any:
    value: Any = dict(roots)
    for key in path[:-1]:
        value = _globals(value) if key == _GLOBALS else _own_items(value)[key]
    if value is None:
        raise LookupError(path)
    return _own_items(value)
