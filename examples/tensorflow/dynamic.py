"""Fits a linear model with workers that know only the servers. It knows nothing of Paceline.

Usage: dynamic.py STEPS

Each worker runs a graph of its own against the variables on the ps, so any number may take part.
"""

import sys
import time
from typing import Any

import tensorflow.compat.v1 as tf

TRUTH = [[2.0], [-3.0], [0.5], [1.0]]
BATCH = 48
STEP_SECONDS = 0.05  # stands in for the compute of a real model


def train(resolver: Any, server: Any, steps: int) -> None:
    cluster, index = resolver.cluster_spec(), resolver.task_id
    placement = tf.train.replica_device_setter(
        cluster=cluster, worker_device=f"/job:worker/task:{index}"
    )
    with tf.device(placement):
        weights = tf.Variable(tf.zeros([4, 1]), name="weights")
        done = tf.train.get_or_create_global_step()
        inputs = tf.random.normal([BATCH, 4])
        loss = tf.reduce_mean((inputs @ weights - inputs @ TRUTH) ** 2)
        (gradient,) = tf.gradients(loss, weights)
        # The ps has never heard of this worker and cannot fetch from it, so the session feeds it.
        with tf.device(weights.device):
            pushed = tf.placeholder(tf.float32, weights.shape)
            optimizer = tf.train.GradientDescentOptimizer(0.05)
            descend = optimizer.apply_gradients([(pushed, weights)], done)
    unset = tf.report_uninitialized_variables()

    with tf.Session(server.target) as session:
        # A worker that joins, or starts again, must not wipe out what has been learned.
        if session.run(unset).size:
            session.run(tf.global_variables_initializer())
        while (step := session.run(done)) < steps:
            error, slope = session.run([loss, gradient])
            session.run(descend, {pushed: slope})
            print(f"worker {index}: step {step + 1}, loss {error:.6f}")
            time.sleep(STEP_SECONDS)
        print(f"learned {session.run(weights).ravel().tolist()}")


def main() -> None:
    tf.disable_eager_execution()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id)
    if resolver.task_type == "ps":
        server.join()
    else:
        train(resolver, server, int(sys.argv[1]))


if __name__ == "__main__":
    main()
