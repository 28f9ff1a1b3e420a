"""Fits a line with Paddle's collective data parallelism. It does not use Paceline.

Usage: train.py DIR STEPS

It resumes from DIR/checkpoint.pdparams, and ends early once DIR/stop exists. Each rank sees
only its own columns of the data, so all the weights are learned only if gradients are shared.
"""

import os
import sys
import time
from pathlib import Path

import paddle
from paddle import distributed

TRUTH = [[2.0], [-3.0], [0.5], [1.0]]
SAVE_EVERY = 10
STEP_SECONDS = 0.02  # simulates the compute time of a real model


def is_stopped(folder: Path) -> bool:
    """Returns rank 0's decision to stop, because all ranks must exit at the same step."""
    found = paddle.to_tensor([int((folder / "stop").exists())])
    if distributed.get_world_size() > 1:
        distributed.broadcast(found, 0)
    return bool(found)


def main(folder: Path, steps: int) -> None:
    distributed.init_parallel_env()
    rank, world = distributed.get_rank(), distributed.get_world_size()
    folder.mkdir(exist_ok=True)

    model = paddle.nn.Linear(len(TRUTH), 1, bias_attr=False)
    checkpoint, done = folder / "checkpoint.pdparams", 0
    if checkpoint.exists():
        state = paddle.load(str(checkpoint))
        model.set_state_dict(state["model"])
        done = state["step"]
    parallel = paddle.DataParallel(model)
    optimizer = paddle.optimizer.SGD(0.2, parameters=parallel.parameters())
    mine = paddle.to_tensor([float(column % world == rank) for column in range(len(TRUTH))])

    for step in range(done + 1, steps + 1):
        features = paddle.randn([32, len(TRUTH)]) * mine
        loss = paddle.nn.functional.mse_loss(parallel(features), features @ paddle.to_tensor(TRUTH))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if step % SAVE_EVERY == 0:
            if rank == 0:
                # Write and then rename, because a rank can be stopped at any moment.
                paddle.save({"model": model.state_dict(), "step": step}, f"{checkpoint}.new")
                os.replace(f"{checkpoint}.new", checkpoint)
            print(f"rank {rank} of {world}: step {step}, loss {float(loss):.6f}")
            if is_stopped(folder):
                break
        time.sleep(STEP_SECONDS)
    print("learned", model.weight.flatten().tolist())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
