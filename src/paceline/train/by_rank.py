"""Finds the parts of the state that differ between the ranks, so that each rank gets back its own.

The common piece holds one rank's whole state. Each rank also saves a record, whose `own` lists the
path and the value of every part that differs. Restoring lays those parts over the common piece.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import fingerprints
from .sharding import Trail

RECORD = "_record"  # its key in a rank's own piece, where it is too large for the common piece
Prints = dict[Trail, int]
Own = list[tuple[Trail, Any]]
_NAMED = 24  # as many as the label of a snapshot has room for


def prints_of(states: Mapping[str, Any]) -> Prints:
    found = (part for name in states for part in fingerprints.parts(states[name], (name,)))
    return {trail: fingerprints.of_part(value) for trail, value in found}


def digests(prints: Prints) -> dict[str, int]:
    """One number for each object. Mostly they are equal, and nothing more needs to be sent."""
    found: dict[str, int] = {}
    for trail, number in prints.items():
        found[trail[0]] = (
            found.get(trail[0], 0) + fingerprints.of_part(f"{trail}{number}")
        ) % 2**64
    return found


def differing(each: Sequence[Mapping[Any, int]]) -> set[Any]:
    """The keys that some rank lacks, or for which the ranks have different numbers."""
    return {key for other in each[1:] for key, _ in other.items() ^ each[0].items()}


def conflicting(each: Iterable[Mapping[Any, int]]) -> set[Any]:
    """The keys for which two ranks have different numbers."""
    first: dict[Any, int] = {}
    pairs = (pair for prints in each for pair in prints.items())
    return {key for key, number in pairs if first.setdefault(key, number) != number}


def part_at(states: Any, trail: Trail) -> Any:
    return functools.reduce(operator.getitem, trail, states)


def own_parts(states: Mapping[str, Any], prints: Prints, different: set[Trail]) -> Own:
    """This rank's value of each part that differs, unless a larger such part holds it."""
    return [
        (trail, part_at(states, trail))
        for trail in prints
        if trail in different and not any(trail[:at] in different for at in range(len(trail)))
    ]


def overlaid(states: Mapping[str, Any], own: Own) -> dict[str, Any]:
    result = dict(states)
    for trail, value in own:
        result = _replaced(result, trail, value)
    return result


def _replaced(container: Any, trail: Trail, value: Any) -> Any:
    result = list(container) if type(container) is tuple else copy.copy(container)
    key = trail[0]
    result[key] = _replaced(container[key], trail[1:], value) if trail[1:] else value
    return tuple(result) if type(container) is tuple else result


def first_of_each(trails: Iterable[Trail]) -> list[Trail]:
    return list({trail[0]: trail for trail in reversed(list(trails))}.values())


def named(trails: Iterable[Trail]) -> list[str]:
    """One part of each object, for a message."""
    return sorted(".".join(map(str, trail))[:100] for trail in first_of_each(trails))[:_NAMED]
