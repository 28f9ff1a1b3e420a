"""Gives a resumed DataLoader the random numbers that it would have had without the restart.

Nothing here seeds a generator, so an undisturbed run has the same result as without a callback.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data.dataloader import _DatasetKind, _MultiProcessingDataLoaderIter

from .objects import own_generators, rng
from .patching import Patches, overridden
from .resume import experiment

States = dict[int, bytes]  # pickled generators, by the number of a worker or of a batch
_MAX_RECORDED = 500  # batches of one epoch, with about 5 kB for each


class Workers:
    """Saves and restores the generators in the workers of one loader.

    A worker is some batches ahead of training, so it sends its generators with each batch.
    """

    def __init__(self) -> None:
        self.at_start: States = {}  # of the current pass. Only persistent workers have any
        self.before_last: States = {}  # without the last batch that the loader has yielded
        self._latest: States = {}
        self._unsent: States = {}
        self._ended: States = {}  # of a stream. They may arrive before its last batches are used
        self._loader: Any = None
        self._patches = Patches()

    def watch(self, loader: Any) -> bool:
        """Returns whether the loader has PyTorch's own workers. Call it before the first pass."""
        if loader is not self._loader:
            if self._loader is not None:
                self.close()
                self._latest, self._unsent, self._ended = {}, {}, {}
            is_plain = getattr(type(loader), "_get_iterator", None) is DataLoader._get_iterator
            if is_plain and loader.num_workers:
                self._loader = loader
                self._patches.add(loader, "_get_iterator", self._start)
        return loader is self._loader

    def close(self) -> None:
        self._patches.close()
        self._loader = None

    def states(self) -> States:
        return {**self._latest, **self._ended, **self._unsent}

    def end_pass(self) -> States:
        """Returns the generators with which the next pass will start."""
        if isinstance(batches := getattr(self._loader, "_iterator", None), _Iterator):
            batches.drain()
        return self.states()

    def restore(self, states: States) -> None:
        """Sends each worker its generators with the next batch that it must load."""
        self._unsent = dict(states)

    def skip(self, batches: Any, count: int, states: States) -> None:
        """Skips the first batches of an indexed data set. `states` were saved after the last."""
        # The batches that the workers have already been given can only be waited for.
        loaded = min(count, getattr(batches, "_send_idx", 0))
        skipped = sum(1 for _ in itertools.islice(batches._sampler_iter, count - loaded))
        if skipped and isinstance(batches, _Iterator):
            batches.pass_turns(skipped)
            self.restore(states)
        for _ in itertools.islice(batches, loaded):
            pass
        self._latest.update(states)

    def _start(self, _: object) -> _Iterator:
        loader, generator = self._loader, self._loader.generator
        loader.check_worker_number_rationality()
        self._latest, self._ended = {}, {}
        if not loader.persistent_workers:
            self._unsent = {}
        if self._unsent:  # in an undisturbed run, these workers drew their seed in an earlier pass
            state = (generator or torch.default_generator).get_state()
            generator = torch.Generator().set_state(state)
        start = partial(_start_worker, loader.worker_init_fn)
        with overridden(loader, worker_init_fn=start, generator=generator):
            return _Iterator(loader, self)


class _Iterator(_MultiProcessingDataLoaderIter):  # type: ignore[misc]
    """PyTorch's iterator, which also exchanges generators with its workers."""

    def __init__(self, loader: Any, owner: Workers) -> None:
        self._owner = owner
        super().__init__(loader)

    def drain(self) -> None:
        """Waits for the batches that are being prefetched, because they also draw numbers."""
        self._sampler_iter = iter(())
        for _ in range(self._send_idx - self._rcvd_idx):
            with contextlib.suppress(Exception):  # PyTorch also ignores an unused batch's error
                self._next_data()

    def pass_turns(self, count: int) -> None:
        self._skipped += count
        for _ in range(count % self._num_workers):
            next(self._worker_queue_idx_cycle)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self.drain()
        owner = self._owner
        self._skipped, owner.at_start = 0, owner.states()
        owner._latest, owner._ended = {**owner._latest, **owner._ended}, {}
        super()._reset(loader, first_iter)

    def _get_data(self) -> Any:
        index, data = super()._get_data()
        if isinstance(data, _EndOfStream):
            self._owner._ended[data.worker_id] = data.state
        return index, data

    def _next_index(self) -> Any:
        index, owner = super()._next_index(), self._owner
        worker = (self._send_idx + self._skipped) % self._num_workers
        if worker not in owner._unsent:
            return index
        owner._latest[worker] = owner._unsent.pop(worker)
        return _IndexWithGenerators(index, owner._latest[worker])

    def _process_data(self, *arguments: Any) -> Any:
        batch, worker, state = super()._process_data(*arguments)
        self._owner.before_last = self._owner.states()
        self._owner._latest[worker] = state
        return batch


@dataclass(frozen=True)
class _EndOfStream(torch_worker._IterableDatasetStopIteration):  # type: ignore[misc]
    """PyTorch's message that a worker's stream has ended, with the generators after that end."""

    state: bytes = field(default_factory=lambda: _Fetcher.current.state())


class _Fetcher:
    """Loads the batches of one pass in a worker, and adds the worker's generators to each batch."""

    current: ClassVar[_Fetcher]

    def __init__(self, create: Any, kind: int, data: Any, is_batched: bool, *more: Any) -> None:
        # A stream may draw as it begins, so it must begin only after its generators are restored.
        self._create = cache(partial(create, kind, data, is_batched, *more))
        self.roots = {"data": data, "collate": more[0]}
        self._paths: list[Any] | None = None
        _Fetcher.current = self

    def fetch(self, index: Any) -> tuple[Any, int, bytes]:
        batch, worker = self._create().fetch(index), get_worker_info()
        assert worker
        return batch, worker.id, self.state()

    def state(self) -> bytes:
        if self._paths is None:
            self._paths = own_generators.find(self.roots)
        own = own_generators.capture(self.roots, self._paths)
        return pickle.dumps((rng.capture(portable=False), own))


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    """Replaces two of PyTorch's names, only in the process of this worker."""
    create = _DatasetKind.create_fetcher

    def create_fetcher(kind: int, data: Any, *more: Any) -> Any:
        # The data set may itself use a DataLoader.
        is_own = data is getattr(get_worker_info(), "dataset", None)
        return _Fetcher(create, kind, data, *more) if is_own else create(kind, data, *more)

    _DatasetKind.create_fetcher = create_fetcher
    torch_worker._IterableDatasetStopIteration = _EndOfStream
    if start:
        start(number)


class _IndexWithGenerators:
    """Restores the generators of the worker that unpickles it, and becomes the plain index."""

    def __init__(self, index: Any, state: bytes) -> None:
        self._arguments = state, pickle.dumps(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_worker, self._arguments


def _restore_worker(state: bytes, index: bytes) -> Any:
    shared, own = pickle.loads(state)
    rng.restore(shared)
    own_generators.restore(_Fetcher.current.roots, own)
    return pickle.loads(index)  # last, because the index of a `Sampler` seeds the worker


class RecordedPass:
    """Yields the batches of a pass that a restart must read again, such as that of a stream.

    The second reading has no training between the batches. So this records each generator that the
    data uses, wherever other code has used that generator since the data did.
    """

    def __init__(self, batches: Iterator[Any], recorded: States) -> None:
        """`recorded` is from the first reading, or empty."""
        self._batches, self.recorded, self.count = batches, dict(recorded), 0
        self._left: dict[str, Any] = {}  # each generator, after the data last used it

    def __iter__(self) -> RecordedPass:
        return self

    def __next__(self) -> Any:
        if self.count in self.recorded:
            rng.restore({**rng.capture(), **pickle.loads(self.recorded[self.count])})
        before = rng.capture()
        try:
            return next(self._batches)
        finally:
            used = _changed(rng.capture(), before)
            moved = _changed({name: before[name] for name in used.keys() & before}, self._left)
            if moved and len(self.recorded) < _MAX_RECORDED:
                self.recorded[self.count] = pickle.dumps(moved)
            self._left.update(used)
            self.count += 1


def check_recorded(recorded: States, accept: bool) -> None:
    """Raises if the record of a pass is incomplete, unless the user accepts that."""
    if len(recorded) >= _MAX_RECORDED and not experiment.is_accepted(accept):
        raise RuntimeError(
            "this epoch cannot be resumed exactly: its data must be read again, and it draws from "
            "a global random generator that training also uses. Load the data in a worker, or give "
            "it its own generator. To continue with other random numbers, which may repeat or miss "
            f"samples of this epoch, set {experiment.ACCEPT_VARIABLE}=1"
        )


def _changed(now: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in now.items() if k not in earlier or not rng.are_equal(v, earlier[k])}
