"""Fits a linear model with ParameterServerStrategy. It does not use Paceline.

Usage: servers.py DIR STEPS

The chief schedules steps, and resumes from the latest checkpoint in DIR. Other tasks only serve.
"""

import sys
import time
from typing import Any

import tensorflow as tf

TRUTH = [[2.0], [-3.0], [0.5], [1.0]]
BATCH = 48
STEPS_AT_ONCE = 5
SAVE_EVERY = 50
PAUSE_SECONDS = 0.25  # simulates the compute time of a real model


def serve(resolver: Any) -> None:
    cluster = resolver.cluster_spec()
    tf.distribute.Server(cluster, resolver.task_type, resolver.task_id, protocol="grpc").join()


def coordinate(resolver: Any, folder: str, steps: int) -> None:
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights, done = tf.Variable(tf.zeros([4, 1])), tf.Variable(0)
    checkpoint = tf.train.Checkpoint(weights=weights, step=done)
    checkpoints = tf.train.CheckpointManager(checkpoint, folder, max_to_keep=3)
    checkpoints.restore_or_initialize()

    def descend() -> Any:
        inputs = tf.random.normal([BATCH, 4])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((inputs @ weights - inputs @ TRUTH) ** 2)
        weights.assign_sub(0.05 * tape.gradient(loss, weights))
        done.assign_add(1)
        return loss

    train_step = tf.function(lambda: strategy.run(descend))
    next_save = 0
    while done.numpy() < steps:
        losses = [coordinator.schedule(train_step) for _ in range(STEPS_AT_ONCE)]
        coordinator.join()
        print(f"step {done.numpy()}, loss {losses[-1].fetch():.6f}")
        if done.numpy() >= min(next_save, steps):
            checkpoints.save()
            next_save = done.numpy() + SAVE_EVERY
        time.sleep(PAUSE_SECONDS)
    print(f"learned {weights.numpy().ravel().tolist()}")


if __name__ == "__main__":
    cluster_resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if cluster_resolver.task_type == "chief":
        coordinate(cluster_resolver, sys.argv[1], int(sys.argv[2]))
    else:
        serve(cluster_resolver)
