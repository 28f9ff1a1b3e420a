"""Measures what a fault or a resize costs a realistic job, in steps, next to torchft and torchrun.

Exits 1 if a target is missed. `docs/development/benchmarks.md` has the method and the results.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import step_log
from bench.compare import LAUNCHERS, TWO_RANKS, train_in_turns
from bench.step_log import Pause
from bench.stopwatch import ROOT, Trial, trial

_JOBS = Path(__file__).with_name("gpt")
_NAME = "gpt"
_STEPS = 10**5
_CALM_STEPS = 20  # before each event
_OWN_SAVE_EVERY = 100
_TURN_SECONDS = 1.5
_TIMEOUT_SECONDS = 600  # an empty compiler cache takes minutes on a busy machine
_TORCHFT_RATIO, _RATE_RATIO = 1.25, 0.98
# The namespace has only loopback. torchft gives its peers the host's name as its address.
_ISOLATE = 'PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && hostname localhost && exec "$@"'
_ISOLATED = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", _ISOLATE, "sh"]
_ROWS = {  # the title, and the most steps that the event may cost
    "elastic": ("A killed rank, elastic job", 2),
    "torchft": ("A killed rank, torchft", None),
    "spare": ("A killed rank, fixed size with one spare", 3),
    "elastic join": ("The replacement joins", 3),
    "torchft join": ("The replacement joins, torchft", None),
    "grow": ("The job grows from 1 rank to 2", 3),
    "shrink": ("The job shrinks from 2 ranks to 1", 3),
    "own paceline": ("A killed rank, own checkpoints, Paceline", None),
    "own torchrun": ("A killed rank, own checkpoints, torchrun", None),
}


class Benchmark:
    """Each public method runs one job, and notes what its events have cost."""

    def __init__(self, script: Path, torchft_script: Path, events: int, turns: int) -> None:
        self._script, self._torchft_script = str(script.resolve()), str(torchft_script.resolve())
        self._events, self._turns = events, turns
        self.costs: dict[str, list[tuple[float, float]]] = defaultdict(list)  # seconds, steps
        self.restarted: list[bool] = []  # for each event of a paceline.train job
        self.rates: dict[str, list[float]] = {}

    def elastic(self) -> None:
        with self._job(minReplicas=1, maxReplicas=2) as run:
            self._kill_and_rejoin(run, "elastic")

    def torchft(self) -> None:
        provide = [ROOT / "tools/framework-env", _JOBS / "torchft.txt"]
        python = Path(subprocess.check_output(provide, text=True).strip(), "bin/python")
        with _trial() as run:
            run.env |= {"TORCHFT_USE_OTEL": "false", "no_proxy": "*"}
            _start(run, *_ISOLATED, str(python), self._torchft_script)
            self._kill_and_rejoin(run, "torchft")

    def spare(self) -> None:
        with self._job(spares=1) as run:
            for event in range(self._events):
                run.wait(lambda: _hot_spares(run), seconds_between=2)
                with self._keeping(run, rank=event % 2):
                    pause = run.pause_at_kill(self._kill(run, event))
                self._note("spare", pause, pause.pace_before)

    def resize(self) -> None:
        with self._job(minReplicas=1, maxReplicas=2) as run:
            for _ in range(self._events):
                with self._keeping(run, rank=0):
                    pause = run.pause_at_change(run.scale(_NAME, 1))
                self._note("shrink", pause, pause.pace_before)
                with self._keeping(run, rank=0):
                    pause = run.pause_at_change(run.scale(_NAME, 2))
                self._note("grow", pause, pause.pace_after)

    def rate(self) -> None:
        with _trial() as ours, _trial() as theirs:
            runs = {"paceline": ours, "torchrun": theirs}
            commands = {
                name: [*LAUNCHERS[name], *TWO_RANKS, self._script, "paceline"] for name in runs
            }
            self.rates = train_in_turns(
                runs, lambda name: _start(runs[name], *commands[name]), self._turns, _TURN_SECONDS
            )

    def own(self) -> None:
        for name, launcher in LAUNCHERS.items():
            with _trial() as run:
                _start(run, *launcher, *TWO_RANKS, self._script, "own")
                for event in range(self._events):
                    half_way = int((event + 1.5) * _OWN_SAVE_EVERY)
                    run.train(half_way - run.steps()[-1].number)
                    pause = run.pause_at_kill(self._kill(run, event))
                    self._note(f"own {name}", pause, pause.pace_before)

    @contextlib.contextmanager
    def _job(self, **sizes: int) -> Iterator[Trial]:
        with _trial() as run:
            command = ["python", self._script, "paceline", str(run.folder), str(_STEPS)]
            roles = {"worker": {"replicas": 2, "command": command, **sizes}}
            spec = {"framework": "pytorch", "roles": roles, "runPolicy": {"backoffLimit": -1}}
            run.launch_job(_NAME, spec)
            _warm_up(run)
            yield run

    def _kill_and_rejoin(self, run: Trial, row: str) -> None:
        for event in range(self._events):
            with self._keeping(run, rank=event % 2, is_ours=row == "elastic"):
                old = {step.pid for step in run.steps()}
                pause = run.pause_at_kill(self._kill(run, event))
                self._note(row, pause, pause.pace_before)
                pause = run.pause_at_change(run.first_of_new_process(old))
                self._note(f"{row} join", pause, pause.pace_after)

    def _kill(self, run: Trial, event: int) -> float:
        """Kills ranks 1 and 0 in turn. The moments are spread evenly over the length of a step."""
        times = step_log.progress(run.steps())
        pace = step_log.pace(times[-step_log.PACE_STEPS :])
        victim = run.pid((event + 1) % 2)
        time.sleep((times[-1] + pace * (event + 0.5) / self._events - time.time()) % pace)
        return run.kill(victim)

    @contextlib.contextmanager
    def _keeping(self, run: Trial, rank: int, *, is_ours: bool = True) -> Iterator[None]:
        """Surrounds an event through which this rank should keep its process."""
        run.train(_CALM_STEPS)
        survivor = run.pid(rank)
        yield
        if is_ours:
            self.restarted.append(run.pid(rank) != survivor)
            if self.restarted[-1]:
                print(f"rank {rank} was restarted; the launcher printed:\n{run.output()}")

    def _note(self, row: str, pause: Pause, undisturbed_step: float) -> None:
        self.costs[row].append((pause.seconds, pause.seconds / undisturbed_step))
        paces = f"a step took {pause.pace_before:.3f} s before and {pause.pace_after:.3f} s after"
        print(f"{_ROWS[row][0]}: {pause.seconds:.3f} s; {paces}", flush=True)


@contextlib.contextmanager
def _trial() -> Iterator[Trial]:
    with trial() as run:
        run.timeout = _TIMEOUT_SECONDS
        yield run


def _start(run: Trial, *command: str) -> None:
    run.start([*command, str(run.folder), str(_STEPS)])
    _warm_up(run)


def _warm_up(run: Trial) -> None:
    run.first(lambda step: step.world == 2)
    run.train(_CALM_STEPS)


def _hot_spares(run: Trial) -> int:
    status = json.loads(run.paceline("get", _NAME, "-ojson"))["status"]
    return int(status["roles"]["worker"].get("spares", {}).get("hot", 0))


def report(found: Benchmark) -> bool:
    """Prints the rows that were measured, and returns whether they meet their targets."""
    verdicts = []

    def row(title: str, figures: str, target: str = "", *, is_met: bool = True) -> None:
        verdicts.append(is_met)
        print(f"{title:<44}{figures:>28}   {target}".rstrip() + ("" if is_met else "   MISSED"))

    print()
    row("Medians", f"{'seconds':>8}{'steps':>10}{'worst':>10}", "target")
    medians = {}
    for key, (title, limit) in _ROWS.items():
        if key in found.costs:
            seconds, steps = zip(*found.costs[key], strict=True)
            medians[key] = median = statistics.median(steps)
            figures = f"{statistics.median(seconds):.3f}{median:>10.2f}{max(steps):>10.2f}"
            target = f"at most {limit} steps" if limit else ""
            row(title, figures, target, is_met=not limit or median <= limit)
    if {"elastic", "torchft"} <= medians.keys():
        ours, theirs = medians["elastic"], medians["torchft"]
        title, target = "A killed rank, elastic job over torchft", f"at most {_TORCHFT_RATIO}"
        row(title, f"{ours / theirs:.2f}", target, is_met=ours <= _TORCHFT_RATIO * theirs)
    if found.rates:
        ours, theirs = (statistics.mean(found.rates[name]) for name in LAUNCHERS)
        ratios = [a / b for a, b in zip(*found.rates.values(), strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        title = f"Steps per second, {ours:.2f} over torchrun's {theirs:.2f}"
        figures, target = f"{ours / theirs:.3f} +- {error:.3f}", f"at least {_RATE_RATIO}"
        row(title, figures, target, is_met=ours >= _RATE_RATIO * theirs)
    if found.restarted:
        count = f"{sum(found.restarted)} of {len(found.restarted)}"
        row("Events that restarted the survivor", count, "none", is_met=not any(found.restarted))
    return all(verdicts)


_PARTS: dict[str, Callable[[Benchmark], None]] = {
    "elastic": Benchmark.elastic,
    "torchft": Benchmark.torchft,
    "spare": Benchmark.spare,
    "resize": Benchmark.resize,
    "rate": Benchmark.rate,
    "own": Benchmark.own,
}


def add_options(parser: argparse.ArgumentParser) -> None:
    usual = [name for name in _PARTS if name != "own"]
    add = parser.add_argument
    add("--rows", nargs="*", choices=_PARTS, default=usual, help="default: all but own")
    add("--events", type=int, default=5, help="kills or resizes for each row")
    add("--turns", type=int, default=30, help="of each job, for the step rate; at least 2")
    add("--script", type=Path, default=_JOBS / "ddp.py", help="takes (paceline | own) DIR STEPS")
    add("--torchft-script", type=Path, default=_JOBS / "with_torchft.py", help="takes DIR STEPS")


def measure(options: argparse.Namespace) -> bool:
    found = Benchmark(options.script, options.torchft_script, options.events, options.turns)
    for name in options.rows:
        _PARTS[name](found)
    return report(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    sys.exit(0 if measure(parser.parse_args()) else 1)
