"""Compares the policies on Pollux's jobs, randomly assigned to the same arrival times.

The brackets show how much lower the first policy's mean is.
`docs/development/scheduler.md` has the results.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from paceline.errors import InputError
from paceline.simulation.metrics import metrics_of
from paceline.simulation.policies import policies_named
from paceline.simulation.replay import replay
from paceline.simulation.traces import read_pollux
from paceline.simulation.workload import Workload


def _dealt(workloads: Sequence[Workload], seed: int) -> list[Workload]:
    dice = random.Random(seed)
    # Only `random` is guaranteed to give the same numbers in every version of Python.
    deck = sorted((job for each in workloads for job in each.jobs), key=lambda _: dice.random())
    return [
        replace(each, jobs=[replace(deck.pop(), arrives=job.arrives) for job in each.jobs])
        for each in workloads
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the directory of Pollux's traces")
    parser.add_argument("--deals", type=int, nargs="+", default=range(1, 6), metavar="SEED")
    parser.add_argument("--policy", default="learning,tiresias,edl,fcfs", metavar="NAME,...")
    args = parser.parse_args()
    try:
        policies, workloads = policies_named(args.policy.split(",")), read_pollux(args.folder)
    except InputError as error:
        parser.error(str(error))
    deals = [_dealt(workloads, seed) for seed in args.deals]
    print("| Policy |", *(f"Order {seed} |" for seed in args.deals), "Mean | Mean `P99` |")
    print("|---" * (len(deals) + 3) + "|")
    first: list[float] = []
    for name, policy in policies.items():
        tables = [[metrics_of(replay(each, policy)) for each in deal] for deal in deals]
        means = [fmean(each["meanCompletionSeconds"] for each in table) for table in tables]
        means.append(fmean(means))
        cells = [f"{each:.0f}" for each in means]
        if first:
            margins = (1 - ours / theirs for ours, theirs in zip(first, means, strict=True))
            cells = [f"{cell} ({margin:.1%})" for cell, margin in zip(cells, margins, strict=True)]
        first = first or means
        slowest = fmean(each["p99CompletionSeconds"] for table in tables for each in table)
        print(f"| `{name}` |", *(f"{cell} |" for cell in cells), f"{slowest:.0f} |", flush=True)


if __name__ == "__main__":
    main()
