"""Restores the position of a Lightning Trainer in its data, which Lightning does not do.

A resumed epoch starts with the same generator states as before, so it has the same order. It then
skips the batches that are done.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from ..objects import rng
from ..sampler import Sampler

# Workers reach the same random state only by loading the same batches again. They do so if
# training on those batches took at most this long.
_RELOAD_SECONDS = 30.0


class DataPosition:
    def __init__(self, trainer: Any, keep_batch: bool) -> None:
        self._trainer, self._loop, self._keep_batch = trainer, trainer.fit_loop, keep_batch
        self._accumulation = trainer.accumulate_grad_batches  # before any callback changes it
        self._saved: dict[str, Any] = {}
        self._earlier_size = trainer.world_size
        self._setup: bytes | None = None  # the generators when the loaders were made
        self._epoch: dict[str, Any] = {}  # how it began
        self._began = time.monotonic()
        self._loaders: list[dict[str, Any]] = []
        self.given_batches: list[int | None] = []  # by the script, for each loader

    def capture(self) -> dict[str, Any]:
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        ahead = list(getattr(fetcher, "batches", ()))
        return {
            "setup": self._setup,
            "loaders": self._loaders,
            "epoch": self._epoch,
            "seconds": time.monotonic() - self._began,
            "taken": fetcher.fetched - len(ahead) - self._epoch.get("offset", 0),
            "stateful": self._is_stateful and pickle.dumps((combined._state_dicts(), ahead)),
        }

    def expect(self, saved: dict[str, Any], size: int) -> None:
        """Takes the saved position, before the loaders exist. `size` ranks have saved it."""
        self._saved, self._earlier_size = saved, size

    def set_up(self, set_up: Callable[[], None]) -> None:
        """Replaces the loop's `setup_data`, which creates the loaders and may start them."""
        if self._loop._combined_loader is None or self._loop._should_reload_train_dl:
            if self._setup is None and self._saved.get("setup"):
                rng.restore(pickle.loads(self._saved["setup"]))
            self._setup, self._loaders = pickle.dumps(rng.capture()), []
        set_up()

    def fit_batch(self, loader: Any) -> None:
        """Sets a loader's batch size, so that the global batch stays the same at this size."""
        size, at = self._trainer.world_size, len(self._loaders)
        batches: Any = getattr(loader, "batch_sampler", None)
        given = batches.batch_size if type(batches) is BatchSampler else None
        self.given_batches = [*self.given_batches[:at], given]
        now = {"order": _order(loader), "batch": given and given * size, "chosen_at": size}
        now["step"] = given and given * size * self._accumulation
        earlier = self._saved.get("loaders", [])[at : at + 1]
        if earlier and self._keep_batch and now["order"] != "Sampler":
            then = earlier[0]
            if size != self._earlier_size and not then["order"] == now["order"] == "distributed":
                self._refuse_size(
                    "its loader does not divide one order among the ranks; "
                    'use strategy="ddp" at every size, with a data set that has a length'
                )
            if then["chosen_at"] != size and then["step"] and given:
                share, rest = divmod(then["step"], size * self._accumulation)
                if rest:
                    self._refuse_size(f"its global batch of {then['step']} cannot be split evenly")
                batches.batch_size = share
                object.__setattr__(loader, "batch_size", share)
                now = {**then, "batch": share * size}
        self._loaders.append(now)

    def note_epoch(self) -> None:
        """Records the generators, before anything of the epoch has happened."""
        own = [each.get_state() for each in self._generators()]
        self._epoch = {
            "random": pickle.dumps((rng.capture(), own)),
            "reloaded": self._loop._last_train_dl_reload_epoch,
        }
        self._began = time.monotonic()

    def start_epoch(self, start: Callable[[], None]) -> None:
        """Replaces the epoch loop's `on_run_start`, which may start the loaders again."""
        earlier = self._loop._combined_loader._iterator
        start()
        self._epoch["restarted"] = self._loop._combined_loader._iterator is not earlier
        # Not 0 after a `ckpt_path` from the middle of an epoch.
        self._epoch["offset"] = self._loop.epoch_loop.batch_progress.current.ready

    def rewind_epoch(self) -> None:
        """Restores the generators of the epoch's start, before its hooks run again."""
        if epoch := self._saved.get("epoch"):
            shared, own = pickle.loads(epoch["random"])
            rng.restore(shared)
            for generator, state in zip(self._generators(), own):
                generator.set_state(state)
            self._loop._last_train_dl_reload_epoch = epoch["reloaded"]

    def resume_between_epochs(self) -> None:
        if self._has_loader_states:
            combined = self._loop._combined_loader
            combined._load_state_dicts(pickle.loads(self._saved["stateful"])[0])
            for loader in combined.flattened:
                iter(loader)  # or the next epoch would begin at the end of the last

    def resume_within_epoch(self) -> None:
        """Skips the finished batches. Call it after the hooks, with the saved counters."""
        fetcher, epoch = self._loop._data_fetcher, self._saved.get("epoch", {})
        counts = self._loop.epoch_loop.batch_progress.current
        taken = self._rescaled(self._saved.get("taken", counts.ready))
        counts.ready = counts.started = self._rescaled(counts.ready)
        counts.processed = counts.completed = counts.ready
        offset = self._rescaled(epoch.get("offset", 0))
        self._epoch.update(restarted=epoch.get("restarted", True), offset=offset)
        self._began -= self._saved.get("seconds", 0)
        if self._has_loader_states:
            states, ahead = pickle.loads(self._saved["stateful"])
            self._loop._combined_loader._load_state_dicts(states)
            if ahead:  # and so the fetcher must not load another
                fetcher.iterator = iter(self._loop._combined_loader)
                fetcher.reset()
                fetcher.batches = ahead
            else:
                iter(fetcher)
        else:
            if self._epoch["restarted"]:
                iter(fetcher)
            self._skip(taken)
        fetcher.fetched = taken + offset + len(getattr(fetcher, "batches", ()))
        for sampler in self.samplers():
            for _ in range(taken):
                sampler._advance()

    def samplers(self) -> list[Sampler]:
        found = (getattr(each, "batch_sampler", None) for each in self.loaders())
        return [each for each in found if isinstance(each, Sampler)]

    def loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return list(combined.flattened) if combined is not None else []

    @property
    def _is_stateful(self) -> bool:
        return all(map(_has_state, self.loaders()))

    @property
    def _has_loader_states(self) -> bool:
        is_same_size = self._earlier_size == self._trainer.world_size
        return bool(self._saved.get("stateful")) and is_same_size

    def _generators(self) -> list[Any]:
        holders = [part for each in self.loaders() for part in (each, _index_sampler(each))]
        found = (getattr(each, "generator", None) for each in holders)
        return [each for each in found if hasattr(each, "get_state")]

    def _rescaled(self, count: int) -> int:
        """Converts a number of batches of the saved size into batches of the current size."""
        size, now = self._trainer.world_size, self._loaders[0] if self._loaders else {}
        if size == self._earlier_size or now.get("order") == "Sampler":
            return count
        then = (self._saved.get("loaders") or [{}])[0].get("batch")
        if then and now.get("batch"):
            count = count * then // now["batch"]
        else:
            count = count * self._earlier_size // size
        count = min(count, self._trainer.num_training_batches - 1)
        return int(count - count % self._trainer.accumulate_grad_batches)

    def _skip(self, count: int) -> None:
        fetcher = self._loop._data_fetcher
        first, *others = self._loop._combined_loader._iterator.iterators
        indexes = getattr(first, "_sampler_iter", None)
        is_indexed = indexes is not None and not isinstance(first._dataset, IterableDataset)
        is_brief = self._saved.get("seconds", 0) <= _RELOAD_SECONDS
        if is_indexed and not others and not (first._num_workers and is_brief):
            # The batches that its workers have already been given can only be waited for.
            loaded = min(count, getattr(first, "_send_idx", 0))
            for _ in itertools.islice(indexes, count - loaded):  # type: ignore[arg-type]
                pass
            count = loaded
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                next(batches)

    def _refuse_size(self, why: str) -> None:
        raise RuntimeError(
            f"this run cannot continue with {self._trainer.world_size} ranks instead of "
            f"{self._earlier_size} and keep its result: {why}. A paceline.train.Sampler works at "
            "any size, and LightningCallback(keep_batch=False) accepts another global batch"
        )


def _has_state(loader: Any) -> bool:
    """Returns whether a loader can be restored. torchdata miscounts a stream without a state."""
    data = getattr(loader, "dataset", None)
    holders = [loader, data] if isinstance(data, IterableDataset) else [loader]
    return all(hasattr(each, "load_state_dict") for each in holders)


def _index_sampler(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(batches, "sampler", getattr(loader, "sampler", None))


def _order(loader: Any) -> str:
    batches: Any = getattr(loader, "batch_sampler", None)
    if isinstance(batches, Sampler):
        return "Sampler"
    is_divided = type(batches) is BatchSampler and isinstance(batches.sampler, DistributedSampler)
    return "distributed" if is_divided else "other"
