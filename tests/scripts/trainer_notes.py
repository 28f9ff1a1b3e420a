"""What the scripts for Lightning and Hugging Face note for their test."""

import contextlib
import gc
import json
import os
import time

import numpy
import torch

from paceline.train.resume import experiment

_began = False


def note(kind, **details):
    event = {"kind": kind, "job": "job", "round": int(os.environ.get("PACELINE_ROUND", 0))}
    event |= {name.lower(): int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE")}
    with open("events", "a") as events:
        events.write(json.dumps({**event, "time": time.time(), **details}) + "\n")


def note_batch(done, ids, trainer_class):
    """Ever slower until the file finish-job appears, so that training cannot end too early."""
    global _began
    if not _began:
        # A warm parent freezes what it has imported, which hides that from the collector.
        warm = not any(each is trainer_class for each in gc.get_objects())
        note(
            "start", resumed=done, warm=warm, pid=os.getpid(), pids=os.readlink("/proc/self/ns/pid")
        )
    _began = True
    note("step", step=done + 1, ids=ids.tolist())
    time.sleep(0 if os.path.exists("finish-job") else 0.02 + (done / 70) ** 3)


class Events(list):
    """A list that the callbacks do not restore, so it has only the events of one run."""


class OwnStream(torch.utils.data.IterableDataset):
    """It counts its passes, and draws before its first sample, between samples and after them."""

    def __init__(self, rows):
        self.rows, self.epoch, self.generator = rows, 0, None

    def __iter__(self):
        self.epoch += 1
        self.generator = self.generator or numpy.random.default_rng(0)
        return self._samples(torch.randperm(len(self.rows)).roll(self.epoch))

    def _samples(self, order):
        for at in order:
            yield self.rows[(at + self.generator.integers(5)) % len(self.rows)]
        self.generator.random()


def restart():
    """What follows counts as another process."""
    experiment._PROCESS = os.urandom(8).hex()


@contextlib.contextmanager
def refused(words):
    try:
        yield
    except RuntimeError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was refused with {words!r}")
