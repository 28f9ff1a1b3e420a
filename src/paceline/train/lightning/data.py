"""Restores the position of a Lightning Trainer in its data, which Lightning does not do.

A resumed epoch starts with the same generator states as before, so it has the same order. It then
skips the batches that are done.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from ..loaders import RecordedPass, States, Workers, check_recorded
from ..objects import own_generators, rng
from ..sampler import Sampler

# A data set's other state, such as a count, is the same in a worker only if the worker loads the
# same batches again. It does so if training on those batches took at most this long.
_RELOAD_SECONDS = 30.0
# At another size, every rank has rank 0's position, in which these parts fit no other rank.
_OF_ONE_RANK = ("stateful", "started", "workers", "validation", "recorded", "own")


class DataPosition:
    def __init__(self, trainer: Any, keep_batch: bool, accept_changes: bool) -> None:
        self._trainer, self._loop, self._keep_batch = trainer, trainer.fit_loop, keep_batch
        self._accept = accept_changes
        self._accumulation = trainer.accumulate_grad_batches  # before any callback changes it
        self._saved: dict[str, Any] = {}
        self._earlier_size = trainer.world_size
        self._setup: bytes | None = None  # the generators when the loaders were made
        self._epoch: dict[str, Any] = {}  # how it began
        self._began = time.monotonic()
        self._loaders: list[dict[str, Any]] = []
        self.given_batches: list[int | None] = []  # by the script, for each loader
        # By the number of the loader.
        self._workers: dict[int, Workers] = defaultdict(Workers)
        self._validation: dict[int, Workers] = defaultdict(Workers)
        self._started: dict[int, States] = {}  # the workers' generators when the epoch began
        self._validation_loaders: list[Any] = []
        self._paths: list[Any] = []  # to the own generators
        self._own_at_epoch: own_generators.Saved = {}
        self._own_missing: own_generators.Saved = {}  # of validation data that does not exist yet

    def close(self) -> None:
        for each in (*self._workers.values(), *self._validation.values()):
            each.close()

    def scan(self) -> object:
        """Finds the generators that `capture` looks at."""
        self._paths = own_generators.find(self._holders(with_samplers=False))
        return self._paths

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
            "started": self._started,
            "workers": {at: each.states() for at, each in self._workers.items()},
            "validation": {at: each.end_pass() for at, each in self._validation.items()},
            "recorded": dict(getattr(fetcher.iterator, "recorded", {})),
            "own": (self._own_at_epoch, self._capture_own(self._paths, with_samplers=False)),
        }

    def expect(self, saved: dict[str, Any], size: int) -> None:
        """Takes the saved position, before the loaders exist. `size` ranks have saved it."""
        lost = () if size == self._trainer.world_size else _OF_ONE_RANK
        self._saved = {name: value for name, value in saved.items() if name not in lost}
        self._earlier_size = size

    def set_up(self, set_up: Callable[[], None]) -> None:
        """Replaces the loop's `setup_data`, which creates the loaders and may start them."""
        if self._loop._combined_loader is None or self._loop._should_reload_train_dl:
            if self._setup is None and self._saved.get("setup"):
                rng.restore(pickle.loads(self._saved["setup"]))
            self._setup, self._loaders = pickle.dumps(rng.capture()), []
        set_up()

    def add_validation(self, loader: Any) -> None:
        """Watches persistent workers, which draw their seed only at their first validation."""
        is_kept = not self._trainer.reload_dataloaders_every_n_epochs
        if is_kept and getattr(loader, "persistent_workers", False):
            self._validation[len(self._validation_loaders)].watch(loader)
        if is_kept:
            self._validation_loaders.append(loader)
            self._restore_own(self._own_missing)

    def add_training(self, loader: Any) -> None:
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
        self._workers[at].watch(loader)

    def note_epoch(self) -> None:
        """Records the generators, before anything of the epoch has happened."""
        own = [each.get_state() for each in self._generators()]
        # Before the first epoch, the loaders are already in that epoch's pass.
        states = Workers.end_pass if "restarted" in self._epoch else Workers.states
        self._started = {at: states(each) for at, each in self._workers.items()}
        self._own_at_epoch = self._capture_own(None, with_samplers=True)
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
        self._started = {at: each.at_start for at, each in self._workers.items()}
        self._record_pass({})

    def rewind_epoch(self) -> None:
        """Restores the generators of the epoch's start, before its hooks run again."""
        if epoch := self._saved.get("epoch"):
            shared, own = pickle.loads(epoch["random"])
            rng.restore(shared)
            for generator, state in zip(self._generators(), own):
                generator.set_state(state)
            self._loop._last_train_dl_reload_epoch = epoch["reloaded"]
        self._restore_own(self._saved.get("own", [{}])[0])

    def resume_between_epochs(self) -> None:
        self._restore_workers()
        if self._saved.get("stateful"):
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
        self._restore_workers()
        if self._saved.get("stateful"):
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
        self._restore_own(self._saved.get("own", [{}])[-1])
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

    def _generators(self) -> list[Any]:
        holders = [part for each in self.loaders() for part in (each, _index_sampler(each))]
        found = (getattr(each, "generator", None) for each in holders)
        return [each for each in found if hasattr(each, "get_state")]

    def _holders(self, *, with_samplers: bool) -> dict[str, Any]:
        """Returns what may have its own generator. A sampler draws again as batches are skipped."""
        trainer = self._trainer
        found = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
        parts = ("dataset", "collate_fn", *("batch_sampler", "sampler") * with_samplers)
        for kind, loaders in (("train", self.loaders()), ("validation", self._validation_loaders)):
            for (at, loader), part in itertools.product(enumerate(loaders), parts):
                found[f"{kind} {at} {part}"] = getattr(loader, part, None)
        return found

    def _capture_own(self, paths: list[Any] | None, *, with_samplers: bool) -> own_generators.Saved:
        found = own_generators.capture(self._holders(with_samplers=with_samplers), paths)
        return {**self._own_missing, **found}

    def _restore_own(self, saved: own_generators.Saved) -> None:
        self._own_missing = own_generators.restore(self._holders(with_samplers=True), saved)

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

    def _restore_workers(self) -> None:
        self._started = self._saved.get("started", {})
        for at, states in self._started.items():
            self._workers[at].restore(states)
        for at, states in self._saved.get("validation", {}).items():
            self._validation[at].restore(states)

    def _indexed_batches(self) -> Any:
        """Returns the iterator of the only loader, if it can skip batches without loading them."""
        first, *others = self._loop._combined_loader._iterator.iterators
        is_indexed = hasattr(first, "_sampler_iter") and not others
        return first if is_indexed and not isinstance(first._dataset, IterableDataset) else None

    def _record_pass(self, recorded: States) -> None:
        if self._indexed_batches() is None and not self._is_stateful:
            fetcher = self._loop._data_fetcher
            fetcher.iterator = RecordedPass(fetcher.iterator, recorded)

    def _skip(self, count: int) -> None:
        fetcher, indexed = self._loop._data_fetcher, self._indexed_batches()
        is_brief = self._saved.get("seconds", 0) <= _RELOAD_SECONDS
        if indexed is not None and not (indexed._num_workers and is_brief):
            states = self._saved.get("workers", {}).get(0, {})
            self._workers[0].skip(indexed, count, states)
            return
        recorded = self._saved.get("recorded", {})
        check_recorded(recorded, self._accept)
        self._record_pass(recorded)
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
