"""Fits a line with Paddle's asynchronous parameter server. It does not use Paceline.

Usage: train_ps.py DIR STEPS

Servers and trainers run this same script. A step is one pass over a trainer's share of the data.
Training ends early once DIR/stop exists, and the first trainer saves DIR/weights.npy.
"""

import os
import sys
from pathlib import Path

import numpy
import paddle
from paddle import static
from paddle.distributed import fleet

TRUTH = [2.0, -3.0, 0.5, 1.0]
SHARDS, ROWS = 4, 64


def write_shard(path: Path, seed: int) -> str:
    """Writes data in Paddle's slot format, where the values of each input follow their count."""
    rows = numpy.random.default_rng(seed).normal(size=(ROWS, len(TRUTH)))
    lines = (f"{len(row)} {' '.join(map(str, row))} 1 {row @ TRUTH}\n" for row in rows)
    path.write_text("".join(lines))
    return str(path)


def train(folder: Path, steps: int, inputs: list[static.Variable]) -> None:
    me, program = fleet.worker_index(), static.default_main_program()
    folder.mkdir(exist_ok=True)
    shards = fleet.util.get_file_shard(list(range(SHARDS)))
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=8, thread_num=1, use_var=inputs, pipe_command="cat")
    dataset.set_filelist([write_shard(folder / f"{me}-{shard}.txt", shard) for shard in shards])

    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    fleet.init_worker()
    for done in range(steps):
        weights = numpy.array(program.global_block().var("weights").get_value()).flatten()
        loss = numpy.square(weights - TRUTH).sum()  # the expected mean squared error
        print(f"trainer {me}, pid {os.getpid()}: step {done}, loss {loss:.6f}")
        if (folder / "stop").exists():
            break
        executor.train_from_dataset(program, dataset)
    if fleet.is_first_worker():
        numpy.save(folder / "weights.npy", weights)
        print("learned", weights.tolist())
    fleet.stop_worker()


def main(folder: Path, steps: int) -> None:
    paddle.enable_static()
    fleet.init()
    features = static.data("features", [None, len(TRUTH)])
    target = static.data("target", [None, 1])
    guess = static.nn.fc(features, 1, weight_attr="weights", bias_attr=False)
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.02), strategy)
    optimizer.minimize(paddle.nn.functional.mse_loss(guess, target))

    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()
    else:
        train(folder, steps, [features, target])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
