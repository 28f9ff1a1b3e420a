"""Runs an unchanged script's `Trainer.fit` or `Trainer.train` with our callback, for `keepState`.

A job may train several times, in one script or in several. Each training has its own directory,
and DIRECTORY/trainings.json lets a later round or job find that directory again.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .messages import log, log_once
from .peers import Peers
from .resume import experiment
from .storage import checksums
from .storage.rounds import check_version, current_job

_VERSION = 1
_ADAPTERS = {"fit": ".lightning.keep_state", "train": ".huggingface.keep_state"}
_is_training = False


def run(method: str, call: partial[Any]) -> Any:
    """Makes the call of a Trainer's `method`. The Trainer is the first argument of `call`."""
    global _is_training
    directory = os.environ.get("PACELINE_KEEP_STATE")
    if _is_training or not directory:  # a training inside a callback is repeated with that callback
        return call()
    adapter = importlib.import_module(_ADAPTERS[method], __package__)
    training, _is_training = Training(Path(directory)), True
    try:
        result = adapter.run(call, training)
    finally:
        _is_training = False
    training.finish()
    return result


def decline(why: str) -> None:
    log_once(f"keepState is not used for this Trainer, because {why}")


def has_all_ranks(size: int) -> bool:
    """Returns whether a Trainer of this size spans the job, and says so if it does not."""
    if size != (ranks := int(os.environ.get("WORLD_SIZE") or 1)):
        decline(f"it uses {size} of the job's {ranks} ranks")
    return size == ranks


class Training:
    """One call of `fit` or `train`."""

    def __init__(self, root: Path) -> None:
        self._root, self._name = root, ""

    def open(self, settings: dict[str, Any], checkpoint: Any) -> Path:
        """Returns the training's directory. `checkpoint` is what the script itself resumes from."""
        peers = Peers()
        described = experiment.describe(settings, peers.size)
        identity = repr([sys.argv, described["settings"], described["seed"]])
        digest = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]
        self._name = peers.run_on_rank0(lambda: self._register(digest, _stamp(checkpoint))) or ""
        return self._root / str(peers.all_gather(self._name)[0])

    def finish(self) -> None:
        if self._name:
            with contextlib.suppress(OSError), self._trainings() as trainings:
                trainings.get(self._name, {}).update(finished=True)

    def _register(self, identity: str, start: str) -> str:
        job, round_ = current_job()
        try:
            with self._trainings() as trainings:
                return choose(trainings, identity, start, job, round_)
        except OSError as error:
            raise RuntimeError(f"keepState cannot use {self._root}: {error.strerror}") from None

    @contextlib.contextmanager
    def _trainings(self) -> Iterator[dict[str, Any]]:
        self._root.mkdir(parents=True, exist_ok=True)
        path = self._root / "trainings.json"
        with path.with_suffix(".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            stored: dict[str, Any] = {"version": _VERSION}
            stored |= json.loads(path.read_bytes()) if path.exists() else {}
            check_version(stored, path, _VERSION)
            trainings = stored.setdefault("trainings", {})
            is_new = not trainings
            yield trainings
            try:
                checksums.write_json(path.with_suffix(".new"), stored)
                path.with_suffix(".new").replace(path)
            except OSError as error:
                if is_new:
                    raise
                log_once(f"cannot write {path}: {error.strerror}")  # a restart must still resume


def choose(trainings: dict[str, Any], identity: str, start: str, job: str, round_: int) -> str:
    """Returns the name of a training's directory, and records its use in `trainings`.

    `identity` stands for the command line and the settings, which may hold a time or random data.
    So without an equal identity, the order of the trainings decides.
    """
    unused = {name: each for name, each in trainings.items() if each["rounds"].get(job) != round_}
    own = [name for name, each in unused.items() if job in each["rounds"]]
    # A new job that names another checkpoint wants to start from that checkpoint.
    others = [name for name, each in unused.items() if name not in own and each["start"] == start]
    name = next((each for each in own + others if unused[each]["identity"] == identity), "")
    if not name and own and unused[own[0]].get("finished"):
        # The script may have skipped that training. Its result must never stand for another one.
        unused[own[0]]["rounds"][job] = round_
        log(f"this training differs from the finished {own[0]}, so it gets a new directory")
    elif not name:
        name = next(iter(own + others), "")
    name = name or f"training-{len(trainings) + 1}"
    chosen = trainings.setdefault(name, {"start": start, "rounds": {}})
    chosen["finished"] = job in chosen["rounds"] and chosen["finished"]
    chosen["identity"], chosen["rounds"][job] = identity, round_
    return name


def _stamp(checkpoint: Any) -> str:
    with contextlib.suppress(OSError, TypeError):
        return f"{os.path.abspath(checkpoint)} {os.stat(checkpoint).st_mtime_ns}"
    return str(checkpoint or "")
