"""Batches whose contents do not depend on how many ranks there are."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sized
from types import FrameType
from typing import Any, Protocol

import torch

from . import experiment, loop_code, loop_source
from .peers import place, say_once
from .reading import Reading
from .worker_seeds import SeededBatch


class Listener(Protocol):
    """The State with which a sampler is registered."""

    def _epochs_begin(self, sampler: Sampler) -> None: ...
    def _epoch_resumes(self, sampler: Sampler, frame: FrameType | None) -> None: ...
    def _batches_resume(self) -> None: ...
    def _epoch_ends(self) -> None: ...
    def _epochs_end(self) -> None: ...
    def _leave(self) -> None: ...


def _nobody() -> None:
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
            raise ValueError(f"{self._samples} samples make no batch of {batch_size}")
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
        self._reading: Reading | None = None
        self._random_before_loader: Any = None
        self._listener: Callable[[], Listener | None] = _nobody

    @property
    def epoch(self) -> int:
        """The one under way, from 0."""
        return self._epoch

    @property
    def weight(self) -> float:
        """What to multiply this rank's mean loss by, for the batch that it is training on.

        Averaged gradients are then those of the whole batch, however unevenly it was split.
        """
        rank, size = place()
        at = self._reading.in_hand() if self._reading else 0
        rest, whole = self._starts(self._done), self._starts(0)
        start = rest[at] if at < len(rest) else whole[(at - len(rest)) % len(whole)]
        count = min(self._batch, self._samples - start)
        return len(range(rank, count, size)) * size / count

    def epochs(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but from the epoch under way."""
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
            if loop_code.is_leaving_loop(sys._getframe().f_back):
                self._tell("_leave")
            raise
        finally:
            self._count = None
        self._tell("_epochs_end")

    def set_epoch(self, epoch: int) -> None:
        """As `DistributedSampler`'s. An epoch that is already done has no batches."""
        self._enter(epoch, sys._getframe().f_back)

    def __len__(self) -> int:
        """Of a whole epoch, with one exception for a script that accumulates gradients.

        Such a script finds the last batch by `i + 1 == len(loader)`, and `i` starts again at 0.
        A schedule that multiplies or divides by the length must still get that of a whole epoch.
        """
        reading = self._reading if self._is_partial and self._accumulates else None
        if reading and reading.length and loop_code.looks_for_last_batch(sys._getframe()):
            return reading.length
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
        if state["of"] != self._samples and place()[0] == 0:
            say_once(
                f"there were {state['of']} samples and are now {self._samples}, "
                "so this epoch may repeat or miss some"
            )
        self._epoch, self._seed = state["epoch"], state["seed"]
        self._done = min(state["done"], self._samples)
        self._done_before = state.get("before", (self._done - 1) // self._batch * self._batch)
        self._is_over = self._is_closed = False
        self._is_resumed, self._is_partial = True, self._done > 0
        self._accumulates = bool(state.get("accumulates"))

    def __getstate__(self) -> dict[str, object]:
        """Without its State, for code that copies a DataLoader."""
        return {**vars(self), "_listener": _nobody, "_reading": None}

    def _tell(self, event: str, *details: object) -> None:
        if listener := self._listener():
            getattr(listener, event)(*details)

    def _enter(self, epoch: int, frame: FrameType | None) -> None:
        self._is_behind, self._is_over, self._is_closed = epoch < self._epoch, False, False
        if self._is_behind and place()[0] == 0:
            say_once("the script runs again through epochs that are done; use sampler.epochs(N)")
        if epoch > self._epoch:
            self._check_commits()
            self._epoch, self._done, self._done_before, self._reading = epoch, 0, 0, None
            self._is_resumed = self._is_partial = False
        elif self._is_resumed and not self._is_behind:
            self._tell("_epoch_resumes", self, frame)

    def _batches(self) -> Iterator[list[int]]:
        if self._is_behind:
            return
        # An endless loop over the loader begins its next pass before the last batch is committed.
        earlier = self._reading if self._count is None else None
        if earlier and not (earlier.is_used_up and earlier.committed < earlier.length):
            earlier = None
        if self._is_over and not earlier:
            self._enter(self._epoch + 1, None)
        rank, size = place()
        epoch = earlier.epoch + 1 if earlier else self._epoch
        starts, order = self._starts(0 if earlier else self._done), self._order(epoch)
        reading = self._reading = Reading(epoch, len(starts), earlier)
        # A DataLoader draws a number as it starts, where an unbroken run may not have started one.
        if self._is_resumed and self._is_partial and not earlier:
            self._tell("_batches_resume")
        elif self._is_resumed and self._epoch and reading.has_persistent_workers and not earlier:
            torch.set_rng_state(self._random_before_loader)
        self._is_over, seeds = not starts, (self._seed, self._samples, epoch, rank)
        whole, missed = len(self._starts(0)), ""
        if self._accumulates and 0 < len(starts) < whole:
            missed = loop_source.missed_last_step(len(starts), whole)
        for start in starts:
            if missed and start == starts[-1]:
                raise RuntimeError(
                    f"this epoch was resumed, so enumerate counts only {len(starts)} of its "
                    f"{whole} batches, and `{missed}` misses the last optimizer step. Write "
                    "len(loader) in that test and run again. The saved state is correct"
                )
            batch = order[start : start + self._batch]
            reading.given += 1
            # Every rank must take every step, so one with no share borrows a sample, at weight 0.
            yield SeededBatch(batch[rank::size].tolist() or [int(batch[0])], (*seeds, start))
        reading.is_exhausted = True

    def _note_backward(self) -> None:
        if self._reading:
            self._reading.note_backward()

    def _commit(self) -> None:
        reading = self._reading
        count = reading.commit(self._stride) if reading else 1
        self._advance(count)
        if not self._is_over or count > self._stride:  # the last commit may cover fewer
            self._stride = count
        self._accumulates |= count > 1
        # A script that commits once for each epoch does so after its code for the epoch's end.
        self._is_closed = bool(reading and reading.has_ended and count >= len(self._starts(0)))

    def _advance(self, batches: int = 1) -> None:
        self._is_resumed = self._spans_epochs = False
        while self._reading and self._reading.epoch > self._epoch:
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
        """While the script is inside `epochs`."""
        left = 0 if self._is_closed else len(self._starts(self._done))
        if (later := (self._count or 0) - self._epoch - 1) < 0:
            return 0
        return math.ceil(left / self._stride) + later * math.ceil(
            len(self._starts(0)) / self._stride
        )

    def _check_commits(self) -> None:
        """Not for a few, which a loader may have fetched for a script that cut its epoch short."""
        left = len(self._starts(self._done))
        given = self._reading.length if self._reading and self._reading.is_exhausted else 0
        if given and 2 * left >= given - 1 and left > self._stride and place()[0] == 0:
            say_once(
                "an epoch's batches were not all committed, so a restart would repeat samples; "
                "register the sampler with the State, and commit once for each batch"
            )

    def _starts(self, done: int) -> range:
        return range(done, self._samples - (self._batch - 1) * self._drop_last, self._batch)

    def _order(self, epoch: int) -> torch.Tensor:
        if not self._shuffle:
            return torch.arange(self._samples, device="cpu")
        dice = torch.Generator().manual_seed(self._seed + epoch)
        return torch.randperm(self._samples, generator=dice, device="cpu")
