"""Copies and restores the variables that the script's loop carries from one step to the next."""

from __future__ import annotations

import ast
import collections
import contextlib
import ctypes
import numbers
import random
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...objects.registry import Registry
from ...resume.after_commit import _is_assigned
from ...resume.loop_source import called_name
from ...resume.loop_variables import CLOCK
from .site import Site, operands
from .statements import MISSING, Namespaces, Place, Statement, function_of

_OF_PROCESS = re.compile(r"getpid|gethostname|current_device|fileno|gpu(_id)?|device(_id)?")
_SCALARS = frozenset({int, float, bool, str, type(None)})
_CONTAINERS = (list, dict, set, collections.deque)
_MAX_ITEMS, _MAX_NESTED = 1024, 32


class Contents(NamedTuple):
    """What a container, an array or a tensor held."""

    owner: Any  # None in another process
    items: Any  # or the length of a long list
    nested: tuple[Contents, ...] = ()


class Variables:
    """The variables of one site."""

    def __init__(self, site: Site, registry: Registry, namespaces: Namespaces) -> None:
        self._site = site
        self._registered = {id(e) for e in (*registry.objects.values(), *registry.parameters())}
        self._registered |= {id(g) for e in registry.optimizers.values() for g in e.param_groups}
        self._stores: dict[Place, list[Statement]] = {}
        for statement in site.training:
            for place in statement.stores:
                self._stores.setdefault(place, []).append(statement)
        self.overwritten, self._carried = self._find_carried()
        self.changed = set(self._stores)
        # A joiner has read another `state.step` than the survivors, as in `first = state.step`.
        resumed = site.derived_from({"step", "epoch", *registry.objects}) - site.rank_words
        read = {place for each in site.training for place in each.reads}
        offsets = {e for e in read if e.keys[-1] in resumed and type(e.get(namespaces)) is int}
        parameters = {
            Place(scope.root, (name,))
            for scope, caller in zip(site.scopes[1:], site.running)
            for name in scope.code.co_varnames[: scope.code.co_argcount]
            if site.loops[0] in caller.context.loops
        }
        parameters = {each for each in parameters if is_plain(each.get(namespaces))}
        self.places = [
            place
            for place in sorted(self.changed | offsets | parameters, key=str)
            if not place.is_temporary
            and Place(place.root, place.keys[:1]) not in self.overwritten
            and not self.is_registered(place, namespaces, dict)
        ]
        self.of_rank = self._spread(site.rank_words, is_rank=True)
        words = {word for each in site.training for word in each.words}
        own = {each for each in words if CLOCK.search(each) or _OF_PROCESS.fullmatch(each)}
        self.of_process = self._spread(own, is_rank=False)
        moving = resumed | {each.keys[-1] for each in self.changed - self.of_rank - self.of_process}
        self.of_process |= {
            place
            for place in parameters - self.changed
            if place.keys[0] in site.rank_words
            or not any(moving & {*operands(e)} for e in site.definitions.get(place.keys[0], ()))
        }
        self.obstacle = next(self._unregistered(namespaces), "")

    def is_registered(self, place: Place, namespaces: Namespaces, owner: type = object) -> bool:
        """Returns whether the place is a registered object, or lies in one of the given type."""
        *owners, value = (each.get(namespaces) for each in place.prefixes())
        found = [value, *(each for each in owners if isinstance(each, owner))]
        return not self._registered.isdisjoint(map(id, found))

    def capture(self, namespaces: Namespaces) -> dict[Place, Any]:
        found = {}
        for place in self.places:
            value = place.get(namespaces)
            if type(value) in _SCALARS or is_plain(value):
                found[place] = value
            elif value is not MISSING:
                if contents := _contents(value):
                    found[place] = contents
                carrier = self._carried.get(place)
                is_added = contents and isinstance(getattr(carrier, "node", None), ast.AugAssign)
                if carrier and not is_added and not _may_be_carried(value):
                    self.obstacle = (
                        f"the loop keeps `{place}` from one step to the next "
                        f"({carrier.where}); register it with the State in a dict"
                    )
        return found

    def restore(
        self, values: dict[Place, Any], frames: dict[str, FrameType], namespaces: Namespaces
    ) -> None:
        for place, value in sorted(values.items(), key=lambda each: len(each[0].keys)):
            if isinstance(value, Contents):
                value = _refill(value, place.get(namespaces))
            if value is MISSING or value is place.get(namespaces):
                continue
            owner, key = Place(place.root, place.keys[:-1]).get(namespaces), place.keys[-1]
            if isinstance(owner, dict) and key not in getattr(owner, "__dict__", ()):
                owner[key] = value
            elif owner is not MISSING and owner is not None:
                setattr(owner, key, value)
            if len(place.keys) == 1 and (frame := frames.get(place.root)):
                frame.f_locals[key] = value
                if sys.version_info < (3, 13):
                    ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def _spread(self, words: set[str], *, is_rank: bool) -> set[Place]:
        """Returns the variables that are computed from the words, or set only by some ranks."""
        found: set[Place] = set()
        for _ in range(3):
            for place, statements in self._stores.items():
                for each in statements:
                    value = each.stores[place]
                    used = set(operands(value)) - {place.keys[-1]}
                    if isinstance(value, ast.JoinedStr) or each.has_call("format", "join", "str"):
                        used |= each.words
                    is_direct = value is not None and not any(map(called_name, ast.walk(value)))
                    if (
                        used & words
                        or (is_direct and each.reads & found)
                        or (is_rank and self._site.depends_on_rank(each))
                    ):
                        found.add(place)
        return found

    def _find_carried(self) -> tuple[set[Place], dict[Place, Statement]]:
        """Returns the variables that each step assigns anew, and those that a step hands on."""
        site, overwritten, carried = self._site, set[Place](), {}
        header = site.headers[site.loop]
        inside = site.running[site.scopes.index(header.context.scope) :]
        for running in inside:
            scope, line = running.context.scope, running.node.lineno
            loops = [each for each in site.loops if site.headers[each].context.scope is scope]
            loop = site.loop if running is inside[0] else loops[-1] if loops else None
            source = function_of(scope.code)
            nodes = [each for each in ast.walk(loop or source) if isinstance(each, ast.Name)]
            early = {each.id for each in nodes if _is_assigned(each) and each.lineno < line}
            late = {each.id for each in nodes if not _is_assigned(each) and each.lineno > line}
            bound, exposed = {each.id for each in nodes if _is_assigned(each)}, set[str]()
            assigned = _assigned([loop] if loop else source.body, set(), exposed, loop)
            # A variable without a value before the loop can only be read after its assignment.
            before = (e for e in ast.walk(source) if loop and getattr(e, "lineno", 0) < loop.lineno)
            initial = {getattr(e, "id", None) or getattr(e, "arg", None) for e in before}
            for name in {each.id for each in nodes}:
                place = scope.place(ast.Name(name))
                if not place or place not in self._stores:
                    continue
                if name in bound and name in (exposed & initial) | (early & late):
                    carried[place] = self._stores[place][0]
                elif name in assigned - early - exposed:
                    overwritten.add(place)
        for each in site.step:
            if isinstance(each.node, ast.Assign):
                shared = [e for e in each.stores if e in each.reads and not e.is_temporary]
                carried.update({e: each for e in shared if len(e.keys) > 1})
        return overwritten, carried

    def _unregistered(self, namespaces: Namespaces) -> Iterator[str]:
        """Yields a reason for each object of a library whose state a step changes."""
        calls = [(e, call) for e in self._site.step for call in e.calls]
        bases = [(e, e.context.scope.place(getattr(c.func, "value", None)), c) for e, c in calls]
        seeded = {place for _, place, call in bases if called_name(call).endswith("seed")}
        for each, place, call in bases:
            value = place.get(namespaces) if place else None
            is_stepped = called_name(call) in ("step", "update_parameters")
            has_state = hasattr(type(value), "load_state_dict") and getattr(value, "_enabled", True)
            if place and is_stepped and has_state and not self.is_registered(place, namespaces):
                yield f"each step changes `{place}` ({each.where}); register it with the State"
        for each in self._site.step:
            for place in each.reads - seeded - self.changed:
                value = place.get(namespaces)
                is_numpy = type(value).__module__.startswith("numpy.random")
                if is_numpy or isinstance(value, (random.Random, torch.Generator)):
                    yield (
                        f"the loop draws from its own generator `{place}` ({each.where}); "
                        "seed it from state.step in each step, or use the global generator"
                    )


def is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= _MAX_NESTED and all(map(is_plain, value))
    return type(value) in _SCALARS or isinstance(value, numbers.Number)


def is_sum(value: Any) -> bool:
    """Returns whether a captured value is a number, or a small tensor that is cheap to read."""
    items = value.items if isinstance(value, Contents) else None
    if isinstance(items, torch.Tensor):
        return bool(items.is_cpu and items.numel() <= _MAX_NESTED)
    return type(value) in (int, float)


def portable(value: Any) -> Any:
    """Returns a captured value without the objects of this process, or MISSING."""
    if not isinstance(value, Contents):
        return value
    items = value.items
    if isinstance(items, torch.Tensor):
        return Contents(None, items.cpu())
    parts = [*items, *items.values()] if isinstance(items, dict) else items
    if not isinstance(items, _CONTAINERS) or all(map(is_plain, parts)):
        return Contents(None, dict(items) if isinstance(items, dict) else items)
    return MISSING


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _may_be_carried(value: Any) -> bool:
    """Returns False for data, such as a hidden state or a batch that was fetched ahead."""
    if _is_array(value):
        return all(each == 1 for each in value.shape)
    if isinstance(value, (tuple, list, dict)):
        parts: Iterable[Any] = value.values() if isinstance(value, dict) else value
        return all(_may_be_carried(each) for each, _ in zip(parts, range(_MAX_NESTED)))
    return True


def _contents(value: Any, depth: int = 2) -> Contents | None:
    if isinstance(value, torch.Tensor):
        is_small = value.numel() <= _MAX_ITEMS and not isinstance(value, torch.nn.Parameter)
        return Contents(value, value.detach().clone()) if is_small else None
    if not isinstance(value, _CONTAINERS):
        is_small = _is_array(value) and value.size <= _MAX_ITEMS
        return Contents(value, value.copy()) if is_small else None
    if len(value) > _MAX_ITEMS:
        return Contents(value, len(value)) if isinstance(value, list) else None
    nested = []
    if depth and isinstance(value, dict) and len(value) <= _MAX_NESTED:
        for each in value.values():  # as in `meters[name].update(...)` and `totals[name] += ...`
            if type(each) not in _SCALARS:
                is_meter = hasattr(type(each), "update") and not isinstance(each, _CONTAINERS)
                nested.append(
                    _contents(getattr(each, "__dict__", 0) if is_meter else each, depth - 1)
                )
    return Contents(value, value.copy(), tuple(filter(None, nested)))


def _refill(saved: Contents, present: Any) -> Any:
    """Puts the saved contents back, and returns the object that has them, or MISSING."""
    owner, items = present if saved.owner is None else saved.owner, saved.items
    if _is_array(items) and (saved.owner is None or getattr(owner, "requires_grad", False)):
        return (
            items.to(getattr(owner, "device", "cpu"), copy=True) if hasattr(items, "to") else items
        )
    if _is_array(items):
        with torch.inference_mode() if torch.is_tensor(owner) else contextlib.nullcontext():
            if not (owner == items).all():  # a tensor that did not change may not be writable
                owner[...] = items
    elif not isinstance(owner, _CONTAINERS):
        return MISSING
    elif isinstance(items, int):
        del owner[items:]  # type: ignore[union-attr, arg-type]
    else:
        owner.clear()
        if isinstance(owner, dict):
            for key, each in items.items():
                owner[key] = each
        else:
            (owner.update if isinstance(owner, set) else owner.extend)(items)
    for each in saved.nested:
        _refill(each, MISSING)
    return owner


def _assigned(block: list[Any], known: set[str], exposed: set[str], loop: Any) -> set[str]:
    """Returns the names that a block always assigns. Adds those it may read first to `exposed`."""
    known = set(known)
    for node in block:
        head = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]
        head = [each for each in head if not isinstance(each, ast.ExceptHandler)]
        names = [e for part in head for e in ast.walk(part) if isinstance(e, ast.Name)]
        inner = [e.target for p in head for e in ast.walk(p) if isinstance(e, ast.comprehension)]
        bound = {getattr(e, "id", "") for each in inner for e in ast.walk(each)}
        is_update = isinstance(node, ast.AugAssign)
        exposed |= {e.id for e in names if is_update or not _is_assigned(e)} - known - bound
        entered = known | ({e.id for e in names if _is_assigned(e)} - bound)
        body = _assigned(getattr(node, "body", []), entered, exposed, loop)
        other = _assigned(getattr(node, "orelse", []), known, exposed, loop)
        if isinstance(node, ast.If):
            known = body & other
        elif node is loop or not isinstance(node, (ast.For, ast.While, ast.FunctionDef)):
            known = body
    return known
