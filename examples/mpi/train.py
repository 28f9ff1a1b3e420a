"""Trains a softmax classifier on synthetic clusters with mpi4py. It does not use Paceline.

Usage: train.py DIR STEPS

It resumes from DIR/checkpoint.npz, and ends early once DIR/stop exists. On SIGTERM it saves
and exits.
"""

import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

CLASSES, FEATURES = 10, 32
BATCH = 96  # the global batch, so that the result is the same with any number of ranks
SAVE_EVERY = 10
STEP_SECONDS = 0.05  # simulates the compute time of a real model
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))


def samples(seed: int, count: int) -> tuple[Any, Any]:
    dice = np.random.default_rng(seed)
    labels = dice.integers(CLASSES, size=count)
    return CENTRES[labels] + dice.normal(size=(count, FEATURES)), labels


def gradient(weights: Any, points: Any, labels: Any) -> Any:
    scores = points @ weights
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels]
    return points.T @ errors / BATCH


def main(folder: Path, steps: int) -> None:
    world, told_to_leave = MPI.COMM_WORLD, threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_leave.set())
    checkpoint = folder / "checkpoint.npz"
    state = {"weights": np.zeros((FEATURES, CLASSES)), "step": 0}
    if world.rank == 0:
        folder.mkdir(exist_ok=True)
        state = dict(np.load(checkpoint)) if checkpoint.exists() else state
        print(f"{world.size} ranks start after step {state['step']}", flush=True)
    saved = world.bcast(state)
    weights, step, over = saved["weights"], int(saved["step"]), False

    while not over:
        step += 1
        points, labels = (each[world.rank :: world.size] for each in samples(step, BATCH))
        weights -= 0.1 * world.allreduce(gradient(weights, points, labels))
        time.sleep(STEP_SECONDS)
        wish = step >= steps or told_to_leave.is_set() or (folder / "stop").exists()
        over = world.allreduce(wish, MPI.LOR)
        if world.rank == 0 and (over or step % SAVE_EVERY == 0):
            # Write and then rename, because a rank can be killed at any moment.
            np.savez(folder / "draft.npz", weights=weights, step=step)
            (folder / "draft.npz").replace(checkpoint)

    if world.rank == 0:
        points, labels = samples(0, 1000)
        right = (points @ weights).argmax(axis=1) == labels
        print(f"accuracy on held-out points after step {step}: {right.mean():.3f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
