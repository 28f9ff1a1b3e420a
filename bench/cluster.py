"""Measures recovery on a cluster, and compares it with replacing pods and with one machine.

Exits 1 if a target is missed. `docs/development/benchmarks.md` has the method and the results.
"""

import argparse
import contextlib
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from typing import Any

import psutil

from bench.pods import known_inside_as, with_this_machine
from bench.stopwatch import Trial, trial

_KILLS = 3
_STEPS_BETWEEN_FAULTS = 130
_NAME = "bench"
_SPREAD = {
    "maxSkew": 1,
    "whenUnsatisfiable": "ScheduleAnyway",
    "topologyKey": "kubernetes.io/hostname",
    "labelSelector": {"matchLabels": {"paceline.dev/job": _NAME}},
}


def _launch(run: Trial, context: str | None, *, wrapped: bool = True, least: int = 2) -> None:
    words = ["python", str(run.script), str(run.folder), str(10**6)]
    # A container without a command runs unwrapped, and this image runs its arguments.
    container = {"name": "main", "command" if wrapped else "args": words}
    pod = {"containers": [container], "topologySpreadConstraints": [_SPREAD]}
    role = {"replicas": 2, "minReplicas": least, "template": {"spec": pod}}
    job: dict[str, Any] = {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": {"name": _NAME},
        "spec": {"roles": {"worker": role}, "runPolicy": {"backoffLimit": -1}},
    }
    if context:
        job = with_this_machine(job, run.folder, {"OMP_NUM_THREADS": "1"})
        run.env["PACELINE_CONTEXT"] = context
    (run.folder / "job.json").write_text(json.dumps(job))
    run.start(["paceline", "run", "-f", str(run.folder / "job.json")])
    run.first(bool)
    run.train(_STEPS_BETWEEN_FAULTS)


def _kill(run: Trial, rank: int) -> float:
    """Kills a rank, and returns the seconds until its replacement finishes a step."""
    for process in known_inside_as(run.pid(rank)):
        with contextlib.suppress(psutil.Error):
            if str(run.folder) in process.cmdline() and process.environ()["RANK"] == str(rank):
                victim = process
    killed = time.time()
    victim.kill()
    dead = time.time()
    return run.first(lambda step: step.rank == rank and step.time > dead).time - killed


def _delete(run: Trial) -> None:
    run.paceline("delete", _NAME, "--force")
    run.env.pop("PACELINE_CONTEXT", None)


def _power(verb: str) -> None:
    subprocess.run(
        [*shlex.split(os.environ["PACELINE_TEST_CLUSTER"]), "node", "2", verb], check=True
    )


def _lose_a_node(context: str) -> float:
    with trial() as run:
        _launch(run, context, least=1)
        try:
            return run.restart_at_resize(1, lambda: _power("stop"))
        finally:
            _delete(run)
            _power("start")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("context")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(arguments.runs):
        for name in ("same pods", "new pods", "local"):
            with trial() as run:
                context = None if name == "local" else arguments.context
                _launch(run, context, wrapped=name != "new pods")
                for kill in range(_KILLS):
                    samples[name].append(_kill(run, (kill + 1) % 2))
                    run.train(_STEPS_BETWEEN_FAULTS)
                _delete(run)
        samples["node"].append(_lose_a_node(arguments.context))
    for name, values in samples.items():
        print(f"{name} (s):", *(f"{value:.2f}" for value in values))
    ours, pods, local = (statistics.median(samples[n]) for n in ("same pods", "new pods", "local"))
    rows = [
        (f"Killed rank, same pods over new pods ({ours:.2f} s, {pods:.2f} s)", ours / pods, 1 / 15),
        (f"Killed rank, same pods over local ({ours:.2f} s, {local:.2f} s)", ours / local, 2),
        ("Node powered off to training again, the worst (s)", max(samples["node"]), 15),
    ]
    for title, figure, limit in rows:
        print(f"{title:<58}{figure:>8.3f}   at most {limit:.3g}" + "   MISSED" * (figure > limit))
    return int(any(figure > limit for _, figure, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
