"""Compares this checkout with an earlier commit, on the same script in the same run.

It takes the measurements of `bench.compare`, and a shorter goodput run, for both versions in turn.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from bench import compare, train
from bench.stopwatch import ROOT, trial

_TITLES = {
    "recover": "SIGKILL to next finished step (s)",
    "start": "Command to first step, no controller (s)",
    "grow": "Pause when growing from 2 to 3 (s)",
    "memory": "Supervisor, resident (MB)",
    "idle": "Idle controller (% of a core)",
    "get": "`paceline get` over `python -c pass` (s)",
    "goodput": "Steps per second, a kill every 10 s",
}


def _measure(source: Path, samples: compare.Samples) -> None:
    path = f"{source}{os.pathsep}{ROOT}"
    for measure in (compare.start_and_recover, compare.grow):
        with trial() as run:
            run.env["PYTHONPATH"] = path
            measure("paceline", run, samples)
    with trial() as run:
        run.env["PYTHONPATH"] = path
        for key, value in compare.footprint(run).items():
            samples[key, "paceline"].append(value)
    with trial(train.TRAINEE) as run:
        run.env["PYTHONPATH"] = path
        rate = train.rate_with_kills(run, "paceline", "paceline", kills=3, seconds=10)
        samples["goodput", "paceline"].append(rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "archive", arguments.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        sources = [ROOT / "src", Path(directory, "src")]
        for source in sources:
            compileall.compile_dir(source, quiet=1)
        samples: dict[Path, compare.Samples] = {source: defaultdict(list) for source in sources}
        for number in range(arguments.runs):
            for source in sources[:: -1 if number % 2 else 1]:
                _measure(source, samples[source])
    print(f"{'Median (least to most)':<42}{'this checkout':>26}{arguments.commit:>26}")
    for key, title in _TITLES.items():
        rows = [samples[source][key, "paceline"] for source in sources]
        cells = (f"{statistics.median(v):.3f} ({min(v):.3f} to {max(v):.3f})" for v in rows)
        print(f"{title:<42}" + "".join(f"{cell:>26}" for cell in cells))


if __name__ == "__main__":
    main()
