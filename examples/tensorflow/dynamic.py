"""Fits a linear model with workers that know only the servers. It does not use Paceline.

Usage: dynamic.py STEPS

Each worker runs its own graph against the variables on the ps, so any number of workers can join.
"""

import sys
import time
from typing import Any

import tensorflow.compat.v1 as tf

TRUTH = [[2.0], [-3.0], [0.5], [1.0]]
BATCH = 48
STEP_SECONDS = 0.05  # simulates the compute time of a real model


def train(resolver: Any, steps: int) -> None:
    cluster, index = resolver.cluster_spec(), resolver.task_id
    placement = tf.train.replica_device_setter(
        cluster=cluster, worker_device=f"/job:worker/task:{index}"
    )
    with tf.device(placement):
        weights = tf.Variable(tf.zeros([4, 1]), name="weights")
        done = tf.train.get_or_create_global_step()
        inputs = tf.random.normal([BATCH, 4])
        loss = tf.reduce_mean((inputs @ weights - inputs @ TRUTH) ** 2)
        descend = tf.train.GradientDescentOptimizer(0.05).minimize(loss, done)
    unset = tf.report_uninitialized_variables()

    # The ps does not know this worker, so the session sends its address and shares variables.
    config = tf.ConfigProto(cluster_def=cluster.as_cluster_def())
    config.experimental.share_session_state_in_clusterspec_propagation = True
    # TensorFlow lets a session name a server only if the server started under another name.
    server = tf.distribute.Server({"unnamed": [cluster.task_address("worker", index)]})
    with tf.Session(server.target, config=config) as session:
        # A worker that joins, or starts again, must not reset the trained variables.
        if session.run(unset).size:
            session.run(tf.global_variables_initializer())
        while (step := session.run(done)) < steps:
            error, _ = session.run([loss, descend])
            print(f"worker {index}: step {step + 1}, loss {error:.6f}")
            time.sleep(STEP_SECONDS)
        print(f"learned {session.run(weights).ravel().tolist()}")


def main() -> None:
    tf.disable_eager_execution()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "ps":
        tf.distribute.Server(resolver.cluster_spec(), "ps", resolver.task_id).join()
    else:
        train(resolver, int(sys.argv[1]))


if __name__ == "__main__":
    main()
