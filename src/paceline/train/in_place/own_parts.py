"""Keeps the small parts of a rank's state that no other rank has, such as its generators.

Each rank sends them to two neighbours at the top of a step, before it sends gradients, and at the
commit. So if the other ranks have finished a step, the neighbours have the parts of that step.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ..objects import by_rank, fingerprints, rng
from ..objects.dtensor import KeyPath
from ..objects.registry import GRADIENTS, Registry, state_of
from ..sampler import Sampler
from ..saving.last_commit import LastCommit
from ..storage.packing import Packed, unpack
from . import sealing

_RANDOM, _BUFFERS = "_random", "_buffers"
_TORCH = _RANDOM, "torch"
_TOP, _BACKWARD, _COMMIT = _KINDS = range(3)
_SLOTS = 2 * len(_KINDS)  # the last record of each kind, for two steps
_MAX_BYTES = 1 << 20
Parts = dict[KeyPath, Any]


class Record(NamedTuple):
    step: int  # the number of steps that were committed at the top of this step
    number: int  # within the step; 0 at its top
    version: int
    data: bytes  # the packed parts
    sums: bytes = b""  # at the top of a step; see `Captured.sums`


class Differences(NamedTuple):
    """The parts in which another rank differs from this rank at the top of `step`."""

    step: int
    parts: Parts
    is_exact: bool
    sums: bytes = b""  # if the rank had reached the top of `step`

    @property
    def objects(self) -> list[str]:
        """The names of the objects that differ, apart from generators and modules' buffers."""
        return [path[0] for path in self.parts if len(path) == 1]

    @property
    def of_objects(self) -> by_rank.Own:
        return [(path, each) for path, each in self.parts.items() if path[0] != _RANDOM]

    def random(self, base: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the other rank's generators. `base` are those of this rank."""
        theirs = {path[1]: each for path, each in self.parts.items() if path[0] == _RANDOM}
        return rng.detached({**base, **theirs})


class OwnParts:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._buffers: list[KeyPath] = []
        self._objects = {name for name, each in registry.others().items() if isinstance(each, dict)}
        self._differing: set[KeyPath] = set()
        self._top: Parts = {}
        self._top_random: dict[str, Any] = {}
        self._top_data = b""
        self._slot = 0  # of the last record
        self._history: dict[int, Record] = {}
        self.draws = False  # whether a step draws random numbers
        self.obstacle = ""
        self.neighbours: list[Any] = []  # their stores

    @property
    def matter(self) -> bool:
        """Whether a rank could not go on exactly with the parts of another rank."""
        return self.draws or bool(self._differing)

    @property
    def has_differing_objects(self) -> bool:
        return any(path[0] in self._objects for path in self._differing)

    def records(self) -> list[Record]:
        """Returns this rank's last records, unless another rank's parts are just as good."""
        return list(self._history.values()) if self.matter or self._objects else []

    def note_differing(self, key_paths: set[KeyPath]) -> None:
        """Takes the paths at which a save has found the ranks to differ."""
        if key_paths <= self._differing:
            return
        others = self._registry.others()
        for path in sorted(key_paths - self._differing, key=str):
            if path[0] == GRADIENTS or isinstance(others.get(path[0]), Sampler):
                continue
            self._differing.add(path)
            if path[0] in others:
                self._objects.add(path[0])
            elif len(path) == 2 and self._buffer(path) is not None:
                self._buffers = sorted([*self._buffers, path])
            else:
                self.obstacle = f"the ranks do not have the same {by_rank.named([path])[0]}"

    def send_top(self, rank: int, step: int, version: int, small: LastCommit, sums: bytes) -> None:
        """`small` must have been reset at this top."""
        if self._buffers or self._objects or not rng.are_equal(small.random, self._top_random):
            self._pack_top(small.copies)
        self._top_random = small.random
        self._send(rank, _TOP, Record(step, 0, version, self._top_data, sums))

    def _pack_top(self, copies: Mapping[str, Any]) -> None:
        self._top = self._changing()
        for name in self._objects & copies.keys():
            if copies[name].data:
                self._top[name,] = sealing.dumps(copies[name].value())
            elif any(path[0] == name for path in self._differing):
                self.obstacle = f"{name} is large, and differs between the ranks"
        self._top_data = bytes(Packed(self._top).copy())

    def send_backward(self, rank: int, version: int) -> None:
        """Call it only for a backward pass that sends gradients."""
        if not (last := self._history.get(self._slot)):
            return
        self.draws = self.draws or not rng.are_equal(rng.capture(portable=False), self._top_random)
        if self.draws or self._buffers:
            data = bytes(Packed({**self._top, **self._changing()}).copy())
            self._send(rank, _BACKWARD, Record(last.step, last.number + 1, version, data))

    def send_commit(self, rank: int, version: int) -> None:
        """Sends what has changed after the backward pass, such as an average of the buffers."""
        if (last := self._history.get(self._slot)) and self._differing:
            others = self._registry.others()
            names = (path[0] for path in self._top if len(path) == 1)
            objects = {(name,): sealing.dumps(state_of(others[name])) for name in names}
            data = bytes(Packed({**objects, **self._changing()}).copy())
            self._send(rank, _COMMIT, Record(last.step, last.number + 1, version, data))

    def held(self, store: Any, rank: int) -> list[Record]:
        """Returns the records that the rank has sent to this store."""
        keys = (f"own/{rank}/{slot}" for slot in range(_SLOTS))
        found = (store.get(key) for key in keys if store.check([key]))
        return [pickle.loads(sealing.verified(each)) for each in found]

    def of(self, states: Mapping[str, Any], random: Mapping[str, Any]) -> Parts:
        """Returns the parts within a whole state."""
        parts: Parts = {(_RANDOM, kind): each for kind, each in random.items()}
        parts.update({path: by_rank.part_at(states, path) for path in self._buffers})
        parts.update({(name,): states[name] for name in self._objects})
        return parts

    def differences(
        self, records: Iterable[Record], step: int, now: Parts, *, matter: bool, loads: bool = False
    ) -> Differences:
        """Works out another rank's parts for the moment at which this rank's parts are `now`.

        A part that both ranks had in common stays common. Another part is known only if this rank
        has not changed its own since one of the other rank's records. With `loads`, every rank
        has started a DataLoader just before `step`.
        """
        mine = {each[:2]: each for each in sorted(self._history.values())}
        usable = sorted({each for each in records if each[:2] <= (step, 0) and each[:2] in mine})
        if not usable:
            return Differences(step, {}, not matter)
        found = self._compared(usable[-1], mine, step, now, loads=loads)
        # `now` may be from the commit before that top. The epoch's end may lie between them.
        earlier = [each for each in usable if each[:2] < (step, 0)]
        if not found.is_exact and earlier:
            before = self._compared(earlier[-1], mine, step, now, loads=loads)
            if before.is_exact and set(found.objects) <= set(before.objects):
                return before
        return found

    def _compared(
        self, theirs: Record, mine: dict[Any, Record], step: int, now: Parts, *, loads: bool
    ) -> Differences:
        then, parts = self._unpacked(mine[theirs[:2]]), self._unpacked(theirs)
        if loads and not _is_same(then[_TORCH], now[_TORCH]):
            then[_TORCH], parts[_TORCH] = map(_after_loader, (then[_TORCH], parts[_TORCH]))
        parts = {path: each for path, each in parts.items() if not _is_same(each, then.get(path))}
        # An object that has differed before, such as a sum for each epoch, may differ again.
        own = parts.keys() | {path[:1] for path in self._differing if path[0] in self._objects}
        changed = [path for path in own if not _is_same(then.get(path), now.get(path))]
        is_exact = all(path[0] == _RANDOM and not self.draws for path in changed)
        return Differences(step, parts, is_exact)

    def _changing(self) -> Parts:
        parts: Parts = {(_RANDOM, kind): each for kind, each in rng.capture().items()}
        kinds: dict[object, list[tuple[KeyPath, Any]]] = {}
        for path in self._buffers:
            buffer = self._buffer(path)
            kinds.setdefault((buffer.dtype, buffer.device), []).append((path, buffer.detach()))
        for at, group in enumerate(kinds.values()):  # one tensor is packed much faster than many
            paths, tensors = zip(*group)
            parts[_BUFFERS, at] = paths, torch.cat([each.reshape(-1) for each in tensors])
        return parts

    def _unpacked(self, record: Record) -> Parts:
        parts: Parts = unpack(memoryview(bytearray(record.data)))
        parts.update({path: sealing.loads(each) for path, each in parts.items() if len(path) == 1})
        for key in [path for path in parts if path[0] == _BUFFERS]:
            paths, flat = parts.pop(key)
            like = [self._buffer(path) for path in paths]
            parts.update(zip(paths, torch._utils._unflatten_dense_tensors(flat, like)))
        return parts

    def _buffer(self, path: KeyPath) -> Any:
        with contextlib.suppress(AttributeError):
            return self._registry.objects[path[0]].get_buffer(path[1])
        return None

    def _send(self, rank: int, kind: int, record: Record) -> None:
        if len(record.data) > _MAX_BYTES:
            self.obstacle = "more than 1 MB of the state differs between the ranks"
            return
        first = (self._slot // len(_KINDS) + (kind == _TOP)) * len(_KINDS) % _SLOTS
        self._slot = first + kind
        self._history[self._slot] = record
        data = sealing.signed(pickle.dumps(record))
        for store in list(self.neighbours):
            try:
                store.set(f"own/{rank}/{self._slot}", data)
            except RuntimeError:  # the neighbour is lost, and the next collective will say so
                self.neighbours.remove(store)


def _after_loader(state: Any) -> Any:
    """Returns the state of PyTorch's generator after a DataLoader has drawn its workers' seed."""
    generator = torch.Generator().set_state(state.clone())
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return generator.get_state()


def _is_same(value: Any, other: Any) -> bool:
    if torch.is_tensor(value) and torch.is_tensor(other):
        return fingerprints.of_tensor(value) == fingerprints.of_tensor(other)
    if type(value) is tuple:  # Python's generator
        return bool(value == other)
    return by_rank.hashes_of({"": value}) == by_rank.hashes_of({"": other})
