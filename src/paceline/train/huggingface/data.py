"""Saves the part of a rank's state that the Hugging Face Trainer does not save.

That is the generators that gave the epoch its order, the generators of the workers, and the batch
that Accelerate has prefetched. A data set or a collator may have drawn numbers for that batch.
"""

from __future__ import annotations

import contextlib
import pickle
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from ..loaders import RecordedPass, Workers, check_recorded
from ..objects import own_generators, rng
from ..objects.attributes import Attributes, encode
from ..patching import Method, Patches
from ..peers import Peers


class DataPosition:
    def __init__(self, trainer: Any, peers: Peers, patches: Patches) -> None:
        self._rank, self._size = peers.rank, peers.size
        self._trainer = trainer
        self._loader = loader = trainer.callback_handler.train_dataloader
        self._generator = getattr(loader, "synchronized_generator", None)
        self._device = trainer.args.device
        self._attributes = Attributes(trainer.model, trainer.callback_handler.callbacks)
        self._workers = Workers()
        self._evaluation: dict[str, Workers] = defaultdict(Workers)
        self._pass: RecordedPass | None = None
        self._epoch: tuple[Any, ...] | None = None
        self._ahead: Any = None
        self._saved: dict[str, Any] = {}  # each part is removed when it is used
        self._saved_attributes, self._is_within_epoch = b"", False
        self._paths: list[Any] = []  # to the own generators
        self._at_save: Any = None  # the generators
        self._finished = 0  # batches, which the next pass must skip
        self._is_restored = False  # the generators, which the Trainer would set a batch too late
        patches.callback(self._close)
        patches.add(trainer, "_load_rng_state", self._load_random)
        patches.add(trainer.callback_handler, "on_epoch_begin", self._run_epoch_hooks)
        if trainer.args.dataloader_persistent_workers:
            patches.add(trainer, "get_eval_dataloader", self._watch_evaluation)
        base = getattr(loader, "base_dataloader", None)
        self._has_workers = bool(getattr(base, "num_workers", 0))
        if base is None or hasattr(base, "load_state_dict"):
            return
        if base.num_workers and not hasattr(trainer, "get_resumed_dataloader"):
            return  # an older Trainer still resumes with the same samples
        self._is_stream = isinstance(base.dataset, IterableDataset)
        if self._workers.watch(base) or self._is_stream:
            patches.add(base, "_get_iterator", self._start_pass)
            patches.add(trainer, "get_resumed_dataloader", self._resume_loader)
        else:
            patches.add(base, "collate_fn", self._collate_and_keep)

    def _close(self) -> None:
        for each in (self._workers, *self._evaluation.values()):
            each.close()

    def scan(self) -> object:
        """Finds the generators and attributes that `capture` looks at."""
        self._paths = own_generators.find(self._holders(with_sampler=True))
        return self._paths, self._attributes.scan()

    def capture(self) -> dict[str, Any]:
        workers = self._workers
        return {
            "epoch": self._epoch,
            "now": self._generators(self._paths),
            "ahead": self._ahead,
            "workers": (workers.at_start, workers.before_last, workers.states()),
            "evaluation": {name: each.end_pass() for name, each in self._evaluation.items()},
            "pass": (self._pass.recorded, self._pass.count) if self._pass else ({}, 0),
            "attributes": self._attributes.capture(),
        }

    def save(self, path: Path) -> None:
        self.scan()
        self.write(path, self._rank, self.capture())

    def write(self, path: Path, rank: int, captured: dict[str, Any]) -> None:
        ahead = None
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            ahead = None if captured["ahead"] is None else pickle.dumps(captured["ahead"])
        saved = {**captured, "ahead": ahead, "attributes": encode(captured["attributes"])}
        path.mkdir(parents=True, exist_ok=True)
        self._file(path, rank).write_bytes(pickle.dumps(saved))

    def _file(self, path: Path, rank: int) -> Path:
        return path / f"paceline_{rank}_of_{self._size}.pickle"

    def load(self, path: Path, *, is_within_epoch: bool, accept: bool) -> None:
        try:
            saved = pickle.loads(self._file(path, self._rank).read_bytes())
        except FileNotFoundError:  # as at another size
            for file in path.glob("paceline_0_of_*.pickle"):
                attributes = pickle.loads(file.read_bytes())["attributes"]
                self._attributes.restore(attributes, self._device, keep_changed=True)
            return
        self._attributes.restore(saved["attributes"], self._device)
        self._saved_attributes, self._is_within_epoch = saved["attributes"], is_within_epoch
        for name, states in saved["evaluation"].items():
            self._evaluation[name].restore(states)
        at_start, saved["workers"], latest = saved["workers"]
        self._workers.restore(at_start if is_within_epoch else latest)
        if is_within_epoch:
            check_recorded(saved["pass"][0], accept)
        self._saved = saved if is_within_epoch else {"epoch": saved["now"]}
        self._is_restored = not is_within_epoch
        self._at_save = saved["now"]

    def begin_epoch(self) -> None:
        if epoch := self._saved.pop("epoch", None):
            rng.restore(epoch[0])
            if self._generator is not None and epoch[1] is not None:
                self._generator.set_state(epoch[1])
            own_generators.restore(self._holders(with_sampler=True), epoch[2])
        self._epoch = self._generators()
        if getattr(self._loader, "skip_batches", 0):
            self._loader.skip_batches = 0

    def _run_epoch_hooks(self, run: Method, *arguments: Any, **named: Any) -> Any:
        """Restores the attributes again, because a hook that runs a second time may reset them."""
        saved, self._saved_attributes = self._saved_attributes, b""
        self._attributes.restore(saved, self._device)
        control = run(*arguments, **named)
        self._attributes.restore(saved if self._is_within_epoch else b"", self._device)
        return control

    def _holders(self, *, with_sampler: bool = False) -> dict[str, Any]:
        """Returns what may have its own generator. A sampler draws again as batches are skipped."""
        names = ("model", "train_dataset", "eval_dataset", "data_collator")
        sampler = getattr(self._loader, "batch_sampler", None) if with_sampler else None
        return {**{name: getattr(self._trainer, name) for name in names}, "sampler": sampler}

    def _generators(self, paths: list[Any] | None = None) -> tuple[Any, ...]:
        own = None if self._generator is None else self._generator.get_state()
        return rng.capture(), own, own_generators.capture(self._holders(with_sampler=True), paths)

    def restore_generators(self) -> None:
        if self._at_save:
            rng.restore(self._at_save[0])
            own_generators.restore(self._holders(), self._at_save[2])
        self._is_restored = True

    def _load_random(self, load: Method, checkpoint: str) -> None:
        if not self._is_restored:
            load(checkpoint)
            if self._at_save:  # a save after a fault lacks the Trainer's file of each rank
                rng.restore(self._at_save[0])
            if self._has_workers and "now" in self._saved:  # they have their own copy of the data
                own_generators.restore(self._holders(), self._saved["now"][2])

    def _watch_evaluation(self, get: Method, eval_dataset: Any = None) -> Any:
        """Watches persistent workers, which draw their seed only at their first evaluation."""
        loader = get(eval_dataset)
        name = eval_dataset if isinstance(eval_dataset, str) else ""
        self._evaluation[name].watch(getattr(loader, "base_dataloader", None))
        return loader

    def _resume_loader(self, copy: Method, loader: Any, count: int) -> Any:
        """Skips batches in the loader itself. The Trainer's copy would have other workers."""
        if self._is_stream:
            loader.skip_batches = count
        elif hasattr(loader, "synchronized_generator"):  # each rank loads its own batches
            self._finished = count
        else:
            return copy(loader, count)
        return loader

    def _start_pass(self, start: Method) -> Any:
        batches = start()
        if count := self._finished:
            self._finished = 0
            self._workers.skip(batches, count, self._saved.pop("workers", {}))
        if batches._num_workers:
            return batches
        recorded, count = self._saved.pop("pass", ({}, 0))
        self._pass = RecordedPass(batches, recorded)
        return self._read_again(self._pass, count)

    def _read_again(self, batches: RecordedPass, count: int) -> Iterator[Any]:
        """Yields the batches. After `count` requests, the generators are those of the save."""
        for batch in batches:
            if batches.count == count:
                self.restore_generators()
            yield batch
        if batches.count == count:
            self.restore_generators()

    def _collate_and_keep(self, collate: Method, rows: Any) -> Any:
        if ahead := self._saved.pop("ahead", None):
            self.restore_generators()
            self._ahead = pickle.loads(ahead)
        else:
            self._ahead = collate(rows)
        return self._ahead
