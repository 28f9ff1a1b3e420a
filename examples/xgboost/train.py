"""Boosts trees over data that is spread across the ranks. It does not use Paceline.

Usage: train.py DIR TREES

It resumes from DIR/checkpoint.ubj, and ends early once DIR/stop exists. Each rank sees only
its own part of a curve, so the model fits all of it only if the ranks really work together.
"""

import hashlib
import math
import os
import sys
import time
from pathlib import Path

import xgboost
from xgboost.tracker import RabitTracker

POINTS = [[at / 50] for at in range(300)]
SAVE_EVERY = 10
TREE_SECONDS = 0.02  # simulates the compute time of a real model


def data(points: list[list[float]]) -> xgboost.DMatrix:
    return xgboost.DMatrix(points, [math.sin(x) for (x,) in points])


def train(folder: Path, trees: int) -> xgboost.Booster:
    rank, world = xgboost.collective.get_rank(), xgboost.collective.get_world_size()
    mine = data(POINTS[len(POINTS) * rank // world : len(POINTS) * (rank + 1) // world])
    checkpoint = folder / "checkpoint.ubj"
    model = xgboost.Booster(model_file=checkpoint) if checkpoint.exists() else None
    while model is None or model.num_boosted_rounds() < trees:
        model = xgboost.train({"eta": 0.3, "max_depth": 4}, mine, SAVE_EVERY, xgb_model=model)
        if rank == 0:
            # Write and then rename, because a rank can be stopped at any moment.
            model.save_model(folder / "new.ubj")
            os.replace(folder / "new.ubj", checkpoint)
        loss = model.eval(mine).rpartition(":")[2]
        print(f"rank {rank} of {world}: step {model.num_boosted_rounds()}, loss {loss}")
        # All ranks must exit at the same step, so rank 0 decides.
        if xgboost.collective.broadcast((folder / "stop").exists(), 0):
            break
        time.sleep(SAVE_EVERY * TREE_SECONDS)
    return model


def main(folder: Path, trees: int) -> None:
    host, port = os.environ["DMLC_TRACKER_URI"], int(os.environ["DMLC_TRACKER_PORT"])
    task, world = os.environ["DMLC_TASK_ID"], int(os.environ["DMLC_NUM_WORKER"])
    folder.mkdir(exist_ok=True)
    tracker = RabitTracker(world, host, port, sortby="task") if task == "0" else None
    if tracker:
        tracker.start()
    with xgboost.collective.CommunicatorContext(
        dmlc_tracker_uri=host, dmlc_tracker_port=port, dmlc_task_id=task
    ):
        model = train(folder, trees)
    if tracker:
        tracker.wait_for()

    guesses = model.predict(data(POINTS))
    error = max(abs(guess - math.sin(x)) for guess, (x,) in zip(guesses, POINTS, strict=True))
    print(f"model {hashlib.sha256(model.save_raw()).hexdigest()[:16]}, worst error {error:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
