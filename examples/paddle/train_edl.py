"""Fits a line with Paddle's parameter server, with trainers that take data from a shard queue.

Servers and trainers run this same script. The manifest says how many passes are made.
"""

import tempfile

import numpy
import paddle
from paddle import static
from paddle.distributed import fleet

from paceline.train import Shards

TRUTH = [2.0, -3.0, 0.5, 1.0]
ROWS = numpy.random.default_rng(0).normal(size=(1000, len(TRUTH)))


def train(inputs: list[static.Variable]) -> None:
    executor, program = static.Executor(paddle.CPUPlace()), static.default_main_program()
    executor.run(static.default_startup_program())
    fleet.init_worker()
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=8, thread_num=1, use_var=inputs, pipe_command="cat")

    shards = Shards(range(len(ROWS)), size=128)
    for shard in shards:
        with tempfile.NamedTemporaryFile("w") as file:
            for row in ROWS[
                shard
            ]:  # in Paddle's slot format, each input's values follow their count
                print(len(row), *row, 1, row @ TRUTH, file=file, flush=True)
            dataset.set_filelist([file.name])
            executor.train_from_dataset(program, dataset)
        print(f"pass {shards.current_pass}: trained on rows {shard.start} to {shard.stop - 1}")

    if shards.may_save():
        weights = numpy.array(program.global_block().var("weights").get_value()).flatten()
        print("learned", weights.tolist())
    fleet.stop_worker()


def main() -> None:
    paddle.enable_static()
    fleet.init()
    inputs = [static.data("features", [None, len(TRUTH)]), static.data("target", [None, 1])]
    guess = static.nn.fc(inputs[0], 1, weight_attr="weights", bias_attr=False)
    loss = paddle.nn.functional.mse_loss(guess, inputs[1])
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = True
    fleet.distributed_optimizer(paddle.optimizer.SGD(0.02), strategy).minimize(loss)
    if fleet.is_worker():
        train(inputs)
    else:
        fleet.init_server()
        fleet.run_server()


if __name__ == "__main__":
    main()
