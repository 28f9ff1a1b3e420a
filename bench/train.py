"""Measures the stall and goodput of `paceline.train`, and the rows of `bench.fault_cost`.

Exits 1 if a target is missed. `docs/development/benchmarks.md` has the method and the results.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint

from bench import fault_cost
from bench.compare import LAUNCHERS, TWO_RANKS
from bench.stopwatch import Trial, trial
from bench.trainee import save
from paceline import train

TRAINEE = Path(__file__).with_name("trainee.py")
_TENSORS = 100
_FIRST_SAVES = 2  # which also reserve memory
_WARM_UP_STEPS, _CALM_STEPS = 100, 400
_OURS, _SAVE, _ASYNC, _COPY = "paceline.train", "torch.save with fsync", "async_save", "a bare copy"


def _stalls(megabytes: int, saves: int, folder: Path) -> dict[str, list[float]]:
    """Times each way to save, alternately. Waiting for a background write is not timed."""
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    model = nn.ParameterList(torch.rand(megabytes * 250_000 // _TENSORS) for _ in range(_TENSORS))
    copies = [each.detach().clone() for each in model]
    state = train.State(folder / "ours", model=model, every=0, keep=1)

    def ours() -> Callable[[], object]:
        state.commit()
        assert state._saver.writer.is_busy, "that step has started no checkpoint"
        return state._saver.writer.wait

    def theirs() -> Callable[[], object]:
        saving = checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "async")

        def finish() -> None:
            saving.result()
            shutil.rmtree(folder / "async")

        return finish

    def plain() -> Callable[[], object]:
        save(folder / "plain.pt", model.state_dict())
        return (folder / "plain.pt").unlink

    def bare() -> Callable[[], object]:
        for copy, each in zip(copies, model, strict=True):
            copy.copy_(each.detach())
        return lambda: None

    ways = {_OURS: ours, _SAVE: plain, _ASYNC: theirs, _COPY: bare}
    found: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_FIRST_SAVES + saves):
        for name, way in ways.items():
            began = time.perf_counter()
            finish = way()
            found[name].append(time.perf_counter() - began)
            finish()
    distributed.destroy_process_group()
    return found


def _start(run: Trial, launcher: str, saves: str) -> None:
    run.env["TRAINEE_SAVES"] = saves
    run.launch([*LAUNCHERS[launcher], *TWO_RANKS])
    run.first(bool)
    run.train(_WARM_UP_STEPS)


def _calm_rate() -> float:
    """Returns the steps per second without faults and without saves."""
    with trial(TRAINEE) as run:
        _start(run, "torchrun", "never")
        first = run.steps()[-1]
        run.train(_CALM_STEPS)
        last = run.steps()[-1]
    return (last.number - first.number) / (last.time - first.time)


def rate_with_kills(run: Trial, launcher: str, saves: str, kills: int, seconds: float) -> float:
    """Returns the new steps per second, from the first kill to one interval after the last."""
    _start(run, launcher, saves)
    first, began = run.steps()[-1].number, time.time()
    for kill in range(kills):
        pause = run.pause_at_kill(run.kill(run.pid(kill % 2)))
        print(f"{launcher}: a kill has cost {pause.seconds:.2f} s", flush=True)
        time.sleep(max(0, began + (kill + 1) * seconds - time.time()))
    return (run.steps()[-1].number - first) / (time.time() - began)


def _report_stalls(megabytes: int, saves: int) -> bool:
    torch.set_num_threads(1)  # as a rank has
    warnings.simplefilter("ignore")
    shared = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir=shared) as memory:
        os.environ["PACELINE_MEMORY"] = memory
        found = _stalls(megabytes, saves, Path(folder))
        del os.environ["PACELINE_MEMORY"]
    ours, targets, verdicts = (
        statistics.median(found[_OURS][_FIRST_SAVES:]),
        {_SAVE: 0.2, _ASYNC: 1},
        [],
    )
    print(f"\n{f'Stall per save of {megabytes} MB (s)':<34}{'first':>8}{'later':>8}{'ratio':>8}")
    for name, values in found.items():
        later = statistics.median(values[_FIRST_SAVES:])
        row = f"{name:<34}{values[0]:>8.3f}{later:>8.3f}{ours / later:>8.3f}"
        if name in targets:
            verdicts.append(ours / later <= targets[name])
            row += f"   at most {targets[name]}" + ("" if verdicts[-1] else "   MISSED")
        print(row, flush=True)
    return all(verdicts)


def _report_goodput(kills: int, seconds: float) -> bool:
    # Measured before and after, because the rate varies by more than the margin to the target.
    before = _calm_rate()
    with trial(TRAINEE) as run:
        rate = rate_with_kills(run, "paceline", "paceline", kills, seconds)
    calm = statistics.mean([before, _calm_rate()])
    ours = rate / calm
    with trial(TRAINEE) as run:
        theirs = rate_with_kills(run, "torchrun", "periodic", kills, seconds) / calm
    print(f"\nGoodput with 50 MB of state and a rank killed every {seconds:g} s")
    verdict = "" if ours >= 0.95 else "   MISSED"
    print(f"{'Paceline with paceline.train':<42}{ours:>8.1%}   at least 95%{verdict}")
    print(f"{'torchrun with periodic checkpoints':<42}{theirs:>8.1%}")
    return not verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the state")
    parser.add_argument("--saves", type=int, default=5, help="0 skips the stall")
    parser.add_argument("--kills", type=int, default=4, help="0 skips goodput")
    parser.add_argument("--seconds", type=float, default=20, help="between kills")
    fault_cost.add_options(parser)
    arguments = parser.parse_args()
    verdicts = [
        not arguments.rows or fault_cost.measure(arguments),
        not arguments.kills or _report_goodput(arguments.kills, arguments.seconds),
        not arguments.saves or _report_stalls(arguments.megabytes, arguments.saves),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
