"""Fits a linear model with MultiWorkerMirroredStrategy. It does not use Paceline.

Usage: train.py DIR STEPS

It resumes from the latest checkpoint in DIR. An evaluator scores each new checkpoint.
"""

import sys
import time
from typing import Any

import tensorflow as tf

TRUTH = [[2.0], [-3.0], [0.5], [1.0]]
BATCH = 48  # the global batch, so that the result is the same with any number of tasks
SAVE_EVERY = 10
STEP_SECONDS = 0.05  # simulates the compute time of a real model


def train(folder: str, steps: int) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    world, leads = strategy.num_replicas_in_sync, strategy.extended.should_checkpoint
    with strategy.scope():
        weights = tf.Variable(tf.zeros([4, 1]), aggregation=tf.VariableAggregation.SUM)
    done = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(weights=weights, step=done)
    checkpoints = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=None)
    checkpoints.restore_or_initialize()

    def descend(step: Any) -> Any:
        rank = tf.distribute.get_replica_context().replica_id_in_sync_group
        inputs = tf.random.stateless_normal([BATCH, 4], [step, 0])[rank::world]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((inputs @ weights - inputs @ TRUTH) ** 2) / BATCH
        weights.assign_sub(0.05 * tape.gradient(loss, weights))
        return loss

    train_step = tf.function(
        lambda step: strategy.reduce("SUM", strategy.run(descend, [step]), axis=None)
    )
    for step in range(int(done) + 1, steps + 1):
        loss = train_step(done.assign(step, read_value=True).read_value())
        print(f"{world} in sync: step {step}, loss {loss:.6f}")
        if leads and (step % SAVE_EVERY == 0 or step == steps):
            checkpoints.save(step)
        time.sleep(STEP_SECONDS)
    print(f"learned {weights.numpy().ravel().tolist()}")


def evaluate(folder: str, steps: int) -> None:
    weights, done = tf.Variable(tf.zeros([4, 1])), tf.Variable(0)
    inputs = tf.random.normal([1000, 4])
    for path in tf.train.checkpoints_iterator(folder):
        tf.train.Checkpoint(weights=weights, step=done).restore(path).expect_partial()
        error = tf.reduce_mean((inputs @ weights - inputs @ TRUTH) ** 2)
        print(f"after {int(done)} steps the error on new data is {error:.6f}")
        if done == steps:
            return


if __name__ == "__main__":
    task = tf.distribute.cluster_resolver.TFConfigClusterResolver().task_type
    (evaluate if task == "evaluator" else train)(sys.argv[1], int(sys.argv[2]))
