"""Compares Paceline with a well-tuned torchrun, on the same script in the same run.

Exits 1 if a target is missed. `docs/development/benchmarks.md` has the method and the results.
"""

import argparse
import contextlib
import functools
import json
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil

from bench.stopwatch import SCRIPT, Trial, trial

_KILLS = 3
_STEPS_BETWEEN_FAULTS = 130
_TURNS, _TURN_SECONDS = 12, 1.0
_IDLE_SECONDS = 10
_COMMAND_RUNS = 30
# Without this, torchrun reads stale addresses after a restart and may never recover.
_TORCHRUN = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "torchrun", "--local-addr=127.0.0.1"]
TWO_RANKS = ["--standalone", "--nproc-per-node=2", "--max-restarts=20"]
LAUNCHERS = {"paceline": ["paceline", "run"], "torchrun": _TORCHRUN}

Samples = dict[tuple[str, str], list[float]]


def start_and_recover(name: str, run: Trial, samples: Samples) -> None:
    began = time.time()
    run.launch([*LAUNCHERS[name], *TWO_RANKS])
    samples["start", name].append(run.first(bool).time - began)
    for kill in range(_KILLS):
        run.train(_STEPS_BETWEEN_FAULTS)
        samples["recover", name].append(run.restart_at_kill((kill + 1) % 2))


def _controller(run: Trial) -> psutil.Process:
    return psutil.Process(json.loads(run.paceline("controller", "status", "-ojson"))["pid"])


def train_in_turns(
    runs: dict[str, Trial], start: Callable[[str], None], turns: int, seconds: float
) -> dict[str, list[float]]:
    """Returns each job's step rates in short alternating turns, as the machine's speed varies."""
    families = {}
    rates: dict[str, list[float]] = {name: [] for name in runs}
    with contextlib.ExitStack() as cleanup:
        for name, run in runs.items():
            start(name)
            roots = [psutil.Process(run.launchers[0].pid)]
            roots += [_controller(run)] if name == "paceline" else []
            families[name] = [p for root in roots for p in (root, *root.children(recursive=True))]
            cleanup.callback(_send, signal.SIGCONT, families[name])
            _send(signal.SIGSTOP, families[name])
        for name in list(runs) * turns:
            _send(signal.SIGCONT, families[name])
            began = time.time()
            time.sleep(seconds)
            times = runs[name].wait(functools.partial(_step_ends, runs[name], began))
            _send(signal.SIGSTOP, families[name])
            rates[name].append((len(times) - 1) / (times[-1] - times[0]))
    return rates


def _send(number: signal.Signals, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # such as a compiler's idle worker
            process.send_signal(number)


def _step_ends(run: Trial, began: float) -> list[float] | None:
    """Leaves out the step that includes the pause. Returns None until a whole step is left."""
    times = [step.time for step in run.steps() if step.rank == 0 and step.time > began][1:]
    return times if len(times) > 1 else None


def _rates(script: Path, samples: Samples) -> None:
    with trial(script) as ours, trial(script) as theirs:
        runs = {"paceline": ours, "torchrun": theirs}

        def start(name: str) -> None:
            runs[name].launch([*LAUNCHERS[name], *TWO_RANKS])
            runs[name].first(bool)
            runs[name].train(_STEPS_BETWEEN_FAULTS * 2)

        for name, rates in train_in_turns(runs, start, _TURNS, _TURN_SECONDS).items():
            samples["rate", name] += rates


def grow(name: str, run: Trial, samples: Samples) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    # Otherwise torchrun would wait 30 s for further nodes.
    agent = [*_TORCHRUN, "--nnodes=2:3", "--max-restarts=20", "--rdzv-backend=c10d", endpoint]
    agent.append("--rdzv-conf=last_call_timeout=1")
    if name == "paceline":
        run.launch(["paceline", "run", "--name=grow", "--nnodes=2:3"])
    else:
        run.launch(agent)
        run.launch(agent)

    def add() -> object:
        ours = name == "paceline"
        return run.paceline("scale", "grow", "--replicas=3") if ours else run.launch(agent)

    run.first(bool)
    run.train(_STEPS_BETWEEN_FAULTS)
    samples["grow", name].append(run.restart_at_resize(3, add))


def footprint(run: Trial) -> dict[str, float]:
    """Measures memory, idle CPU use and the time of `get` while a job is training."""
    run.launch(["paceline", "run", *TWO_RANKS])
    run.first(bool)
    run.restart_at_kill(1)
    run.train(_STEPS_BETWEEN_FAULTS)
    supervisor = psutil.Process(run.steps()[-1].pid).parent()
    controller = _controller(run)
    assert supervisor
    controller.cpu_percent()
    time.sleep(_IDLE_SECONDS)
    figures = {"memory": supervisor.memory_info().rss / 1e6, "idle": controller.cpu_percent()}
    run.paceline("controller", "start")
    run.launchers[0].terminate()
    run.launchers[0].wait()

    def seconds(*command: str) -> float:
        began = time.perf_counter()
        subprocess.run(command, env=run.env, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began

    extra = [
        seconds("paceline", "get") - seconds(sys.executable, "-c", "pass")
        for _ in range(_COMMAND_RUNS)
    ]
    return figures | {"get": statistics.median(extra)}


def _report(samples: Samples, footprint: dict[str, float]) -> bool:
    verdicts = []
    print(f"\n{'':<44}{'Paceline':>10}{'torchrun':>10}{'ratio':>8}   target")
    for key, title, low, high in [
        ("recover", "SIGKILL to next finished step (s)", 0.0, 1 / 20),
        ("start", "Command to first step, no controller (s)", 0.0, 0.75),
        ("grow", "Pause when growing from 2 to 3 (s)", 0.0, 1 / 10),
        ("rate", "Steps per second, undisturbed", 0.98, float("inf")),
    ]:
        ours, theirs = (statistics.median(samples[key, name]) for name in LAUNCHERS)
        verdicts.append(low <= ours / theirs <= high)
        target = f"at least {low}" if low else f"at most {high}"
        row = f"{title:<44}{ours:>10.2f}{theirs:>10.2f}{ours / theirs:>8.3f}   {target}"
        print(row + ("" if verdicts[-1] else "   MISSED"))
    for key, title, limit in [
        ("memory", "Supervisor, resident (MB)", 30),
        ("idle", "Idle controller (% of a core)", 1),
        ("get", "`paceline get` over `python -c pass` (s)", 0.15),
    ]:
        verdicts.append(footprint[key] < limit)
        row = f"{title:<44}{footprint[key]:>10.2f}{'':>18}   under {limit}"
        print(row + ("" if verdicts[-1] else "   MISSED"))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--script", type=Path, default=SCRIPT, help="a script with the same step log"
    )
    arguments = parser.parse_args()
    with trial(arguments.script) as run:
        figures = footprint(run)  # first, so that it fills the disk cache for both
    samples: Samples = defaultdict(list)
    for number in range(arguments.runs):
        for measure in (start_and_recover, grow):
            for name in sorted(LAUNCHERS, reverse=bool(number % 2)):
                with trial(arguments.script) as run:
                    measure(name, run, samples)
        _rates(arguments.script, samples)
        print(f"run {number + 1} of {arguments.runs}", flush=True)
    for (key, name), values in sorted(samples.items()):
        print(f"{key} {name}:", *(f"{value:.2f}" for value in values))
    return 0 if _report(samples, figures) else 1


if __name__ == "__main__":
    sys.exit(main())
