"""Gives batches whose contents do not depend on the number of ranks."""

from __future__ import annotations

import math
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch

from .messages import log_once
from .peers import rank_and_size
from .resume import experiment, loop_source
from .resume.batch_counter import BatchCounter


class Split(NamedTuple):
    """Which share of each batch this rank takes."""

    position: int  # among the ranks that are present
    ranks: int  # that are present
    world_size: int  # by which DDP divides


class Position(NamedTuple):
    """A place within a pass over the batches. The fields are named as in `Sampler`."""

    epoch: int
    first: int
    done: int
    before: int
    committed: int
    missed: str
    is_partial: bool
    stride: int
    accumulates: bool


class Listener(Protocol):
    """The events that a sampler sends to the State with which it is registered."""

    def _epochs_begin(self, sampler: Sampler) -> None: ...
    def _epoch_resumes(self, sampler: Sampler, frame: FrameType | None) -> None: ...
    def _batches_resume(self) -> None: ...
    def _before_batch(self, is_exhausted: bool) -> None: ...
    def _epoch_ends(self) -> None: ...
    def _epochs_end(self) -> None: ...
    def _save_on_exit(self) -> None: ...


def _no_listener() -> None:
    return None


class Sampler:
    """A `batch_sampler` that gives each sample once per epoch, through any change of size.

    `batch_size` is that of all ranks together. Register the sampler with a `State`: each `commit`
    moves it past the batches that were trained on, so what is only fetched ahead does not count.
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._samples = data if isinstance(data, int) else len(data)
        self._batch, self._seed = operator.index(batch_size), operator.index(seed)
        self._shuffle, self._drop_last = shuffle, drop_last
        if self._batch < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        if self._samples < (self._batch if drop_last else 1):
            raise ValueError(f"{self._samples} samples are too few for a batch of {batch_size}")
        self._settings = {
            **experiment.data_settings(data),
            "batch_size": self._batch,
            "shuffle": bool(shuffle),
            "seed": self._seed,
            "drop_last": bool(drop_last),
        }
        self._epoch = 0
        self._done = self._done_before = 0  # samples of this epoch, at the last two commits
        self._is_over = False  # every batch is committed, so the next pass is the next epoch's
        self._is_closed = False  # the script's code at the end of the epoch has run as well
        self._is_behind = False
        self._is_resumed = False  # and the script has not taken a batch yet
        self._is_partial = False  # the epoch under way was resumed after its first batch
        self._accumulates = False
        self._spans_epochs = False  # the last commit covered batches of two epochs
        self._stride = 1  # batches for each commit
        self._count: int | None = None  # of epochs, while the script is inside `epochs`
        self._counter: BatchCounter | None = None
        self._random_before_loader: Any = None
        self._split: Split | None = None  # if it may differ from the process group's numbers
        self._is_watched = self._is_weight_read = False  # for recovery in place
        self._listener: Callable[[], Listener | None] = _no_listener

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._epoch

    @property
    def weight(self) -> float:
        """The factor for this rank's mean loss on the batch that it is training on.

        With this factor, the averaged gradients equal those of the whole batch, even if the batch
        was split unevenly.
        """
        self._is_weight_read, (position, ranks, size) = True, self._shares()
        at = self._counter.uncommitted() if self._counter else 0
        rest, whole = self._starts(self._done), self._starts(0)
        start = rest[at] if at < len(rest) else whole[(at - len(rest)) % len(whole)]
        count = min(self._batch, self._samples - start)
        return len(range(position, count, ranks)) * size / count

    def epochs(self, count: int) -> Iterator[int]:
        """Yields the numbers of `range(count)`, starting at the current epoch."""
        self._count = count
        try:
            self._tell("_epochs_begin", self)
            for epoch in range(self._epoch + (self._is_over or self._is_closed), count):
                self._enter(epoch, sys._getframe().f_back)
                yield epoch
                self._is_closed = self._epoch == epoch
                if epoch + 1 < count:
                    self._tell("_epoch_ends")
        except GeneratorExit:
            if loop_source.is_leaving_loop(sys._getframe().f_back):
                self._tell("_save_on_exit")
            raise
        finally:
            self._count = None
        self._tell("_epochs_end")

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch, as in `DistributedSampler`. A finished epoch has no batches."""
        self._enter(epoch, sys._getframe().f_back)

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch, with one exception.

        A script that accumulates gradients finds the last batch by `i + 1 == len(loader)`, and `i`
        starts at 0 in a resumed epoch. So a comparison gets the number of remaining batches. A
        schedule that multiplies or divides by the length still gets the whole number.
        """
        counter = self._counter if self._is_partial and self._accumulates else None
        if counter and counter.length and loop_source.looks_for_last_batch(sys._getframe()):
            return counter.length
        return len(self._starts(0))

    def __iter__(self) -> Iterator[list[int]]:
        if self._is_resumed and self._random_before_loader is None:
            self._random_before_loader = torch.get_rng_state()
        return self._batches()

    def state_dict(self) -> dict[str, int]:
        position = {"epoch": self._epoch, "done": self._done, "before": self._done_before}
        if self._is_closed:
            position = {"epoch": self._epoch + 1, "done": 0, "before": 0}
        return {
            **position,
            "of": self._samples,
            "seed": self._seed,
            "accumulates": self._accumulates,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state["of"] != self._samples and rank_and_size()[0] == 0:
            log_once(
                f"there were {state['of']} samples and are now {self._samples}, "
                "so this epoch may repeat or miss some samples"
            )
        self._epoch, self._seed = state["epoch"], state["seed"]
        self._done = min(state["done"], self._samples)
        self._done_before = state.get("before", (self._done - 1) // self._batch * self._batch)
        self._is_over = self._is_closed = False
        self._is_resumed, self._is_partial = True, self._done > 0 or "begun" in state
        self._accumulates = bool(state.get("accumulates"))

    def __getstate__(self) -> dict[str, object]:
        """Leaves the State out, for code that copies a DataLoader."""
        return {**vars(self), "_listener": _no_listener, "_counter": None}

    def _tell(self, event: str, *details: object) -> None:
        if listener := self._listener():
            getattr(listener, event)(*details)

    def _enter(self, epoch: int, frame: FrameType | None) -> None:
        self._is_behind, self._is_over, self._is_closed = epoch < self._epoch, False, False
        if self._is_behind and rank_and_size()[0] == 0:
            log_once("the script repeats epochs that are finished; use sampler.epochs(N)")
        if epoch > self._epoch:
            self._check_commits()
            self._epoch, self._done, self._done_before, self._counter = epoch, 0, 0, None
            self._is_resumed = self._is_partial = False
        elif self._is_resumed and not self._is_behind:
            self._tell("_epoch_resumes", self, frame)

    def _batches(self) -> Iterator[list[int]]:
        if self._is_behind:
            return
        # An endless loop over the loader begins its next pass before the last batch is committed.
        earlier = self._counter if self._count is None else None
        if earlier and not (earlier.is_used_up and earlier.committed < earlier.length):
            earlier = None
        if self._is_over and not earlier:
            self._enter(self._epoch + 1, None)
        epoch, first = (earlier.epoch + 1, 0) if earlier else (self._epoch, self._done)
        starts = self._starts(first)
        counter = self._counter = BatchCounter(epoch, len(starts), earlier)
        counter.first = first
        # A DataLoader draws a number as it starts, but an uninterrupted run starts no loader here.
        if self._is_resumed and self._is_partial and not earlier:
            self._tell("_batches_resume")
        elif self._is_resumed and self._epoch and counter.has_persistent_workers and not earlier:
            torch.set_rng_state(self._random_before_loader)
        self._is_over, whole = not starts, len(self._starts(0))
        if self._accumulates and 0 < len(starts) < whole:
            counter.missed = loop_source.missed_last_step(len(starts), whole)
        if self._is_watched and counter.has_workers:
            counter.intercept(lambda: self._tell("_before_batch", counter.is_used))
        yield from self._rest_of(counter)

    def _rest_of(self, counter: BatchCounter) -> Iterator[list[int]]:
        order = self._order(counter.epoch)
        while True:
            if self._is_watched and not counter.has_workers:
                self._tell("_before_batch", counter.is_used)
            if counter.given == counter.length:
                break
            if counter.missed and counter.given + 1 == counter.length:
                raise RuntimeError(
                    f"this epoch was resumed, so enumerate counts only {counter.length} of its "
                    f"{len(self._starts(0))} batches, and `{counter.missed}` misses the last "
                    "optimizer step. Write len(loader) in that test and run again. The saved state "
                    "is correct"
                )
            start, (position, ranks, _) = self._starts(counter.first)[counter.given], self._shares()
            batch = order[start : start + self._batch]
            seed = self._seed, self._samples, counter.epoch, position, start
            counter.given += 1
            # Every rank must take every step, so a rank with no samples gets one at weight 0.
            yield _SeededBatch(batch[position::ranks].tolist() or [int(batch[0])], seed)
        counter.is_exhausted = True

    def _shares(self) -> Split:
        if self._split:
            return self._split
        rank, size = rank_and_size()
        return Split(rank, size, size)

    def _position(self) -> Position:
        """Returns the position, for a moment at which every batch of the script is committed."""
        counter = self._counter
        assert counter
        in_pass = counter.first, self._done, self._done_before, counter.committed, counter.missed
        return Position(self._epoch, *in_pass, self._is_partial, self._stride, self._accumulates)

    def _state_at(self, position: Position) -> dict[str, int]:
        at = {"epoch": position.epoch, "done": position.done, "before": position.before}
        return {**self.state_dict(), **at, "begun": True}

    def _prepare_for(self, position: Position) -> None:
        """Lets a rank that joins enter its loop in that epoch. `_rewind` does the rest."""
        self._epoch, self._done, self._stride = position.epoch, position.done, position.stride
        self._is_over = self._is_closed = False

    def _rewind(self, position: Position, split: Split) -> None:
        """Makes the pass that is under way continue at that position."""
        counter = self._counter
        assert counter
        self._prepare_for(position)
        self._done_before, self._is_partial = position.before, position.is_partial
        self._accumulates, self._split = position.accumulates, split
        counter.first, counter.missed = position.first, position.missed
        counter.length = len(self._starts(position.first))
        counter.rewind(position.committed, self._rest_of(counter))

    def _use_split(self, split: Split) -> None:
        if split != self._shares():
            self._rewind(self._position(), split)
        self._split = split

    def _note_backward(self) -> None:
        if self._counter:
            self._counter.note_backward()

    def _commit(self) -> None:
        counter = self._counter
        count = counter.commit(self._stride) if counter else 1
        self._advance(count)
        if not self._is_over or count > self._stride:  # the last commit may cover fewer
            self._stride = count
        self._accumulates |= count > 1
        # A script that commits once for each epoch does so after its code for the epoch's end.
        self._is_closed = bool(counter and counter.has_ended and count >= len(self._starts(0)))

    def _advance(self, batches: int = 1) -> None:
        self._is_resumed = self._spans_epochs = False
        while self._counter and self._counter.epoch > self._epoch:
            if batches <= (left := len(self._starts(self._done))):
                break
            self._epoch, self._done, self._is_partial = self._epoch + 1, 0, False
            batches, self._spans_epochs = batches - left, left > 0
        self._done_before = self._done
        self._done = min(self._done + batches * self._batch, self._samples)
        self._is_over = not self._starts(self._done)

    def _awaits_epoch_end(self) -> bool:
        return not (self._starts(self._done) or self._is_closed)

    def _steps_left(self) -> int:
        """Returns the number of commits until `epochs` ends."""
        left = 0 if self._is_closed else len(self._starts(self._done))
        if (later := (self._count or 0) - self._epoch - 1) < 0:
            return 0
        return math.ceil(left / self._stride) + later * math.ceil(
            len(self._starts(0)) / self._stride
        )

    def _check_commits(self) -> None:
        """Warns if many batches were not committed. A few may just have been prefetched."""
        left = len(self._starts(self._done))
        given = self._counter.length if self._counter and self._counter.is_exhausted else 0
        if given and 2 * left >= given - 1 and left > self._stride and rank_and_size()[0] == 0:
            log_once(
                "an epoch's batches were not all committed, so a restart would repeat samples; "
                "register the sampler with the State, and commit once for each batch"
            )

    def _starts(self, done: int) -> range:
        return range(done, self._samples - (self._batch - 1) * self._drop_last, self._batch)

    def _order(self, epoch: int) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(self._samples, device="cpu")
        generator = torch.Generator().manual_seed(self._seed + epoch)
        return torch.randperm(self._samples, generator=generator, device="cpu")


class _SeededBatch(list[int]):
    """The indices of a batch. Unpickling them seeds the DataLoader worker that loads the batch.

    This makes random augmentation the same after a restart. A worker's generators cannot be saved,
    because the worker is some batches ahead of training.
    """

    def __init__(self, indices: Iterable[int] = (), seed: object = 0) -> None:
        """`seed` is any value with a stable `repr`."""
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(indices: list[int], seed: object) -> list[int]:
    if torch.utils.data.get_worker_info() is not None:
        generator = random.Random(repr(seed))
        random.seed(generator.getrandbits(64))
        torch.default_generator.manual_seed(generator.getrandbits(63))
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed([generator.getrandbits(32), generator.getrandbits(32)])
    return indices
