"""Fits a linear model with data-parallel JAX. It does not use Paceline.

Usage: train.py DIR STEPS

It resumes from DIR/checkpoint.npz, and saves there also when it is asked to stop.
"""

import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

TRUTH = np.array([2, -3, 0.5, 1], np.float32)
BATCH = 48  # the global batch, so that the result is the same with any number of ranks
SAVE_EVERY = 10
STEP_SECONDS = 0.05  # simulates the compute time of a real model


def loss_of(weights: Any, inputs: Any, targets: Any) -> Any:
    return ((inputs @ weights - targets) ** 2).mean()


def descend(weights: Any, inputs: Any, targets: Any) -> tuple[Any, Any]:
    loss, gradient = jax.value_and_grad(loss_of)(weights, inputs, targets)
    return weights - 0.05 * gradient, loss


def save(path: Path, weights: Any, step: int) -> None:
    """Writes a checkpoint atomically, because a rank can be killed at any moment."""
    np.savez(new := path.with_name("new.npz"), weights=weights, step=step)
    new.replace(path)


def main(folder: Path, steps: int) -> None:
    jax.distributed.initialize()
    rank, world = jax.process_index(), jax.process_count()
    by_rows = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    train_step = jax.jit(descend)

    folder.mkdir(exist_ok=True)
    checkpoint, weights, done = folder / "checkpoint.npz", np.zeros_like(TRUTH), 0
    if checkpoint.exists():
        with np.load(checkpoint) as state:
            weights, done = state["weights"], int(state["step"])

    for step in range(done + 1, steps + 1):
        inputs = np.random.default_rng(step).standard_normal((BATCH, len(TRUTH)), np.float32)
        mine = np.split(inputs, world)[rank]
        batch = [jax.make_array_from_process_local_data(by_rows, a) for a in (mine, mine @ TRUTH)]
        weights, loss = jax.device_get(train_step(weights, *batch))
        print(f"{world} in sync: step {step}, loss {loss:.6f}")
        # JAX catches SIGTERM, and makes all ranks agree on a step after which to stop.
        stopping = multihost_utils.reached_preemption_sync_point(step)
        if rank == 0 and (stopping or step % SAVE_EVERY == 0 or step == steps):
            save(checkpoint, weights, step)
        if stopping:
            return
        time.sleep(STEP_SECONDS)
    print(f"learned {weights.tolist()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
