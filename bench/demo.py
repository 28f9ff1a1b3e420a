"""Shows recovery in place: a job grows, loses rank 0 and shrinks, and its result is unchanged.

Exits 1 if a survivor was restarted, or if the weights differ from those of an undisturbed run.
"""

import sys
import time
from pathlib import Path

from bench.step_log import Pause
from bench.stopwatch import ROOT, Trial, trial

_JOB = Path(__file__).with_name("demo_job.py")
_CALM_STEPS = 15
_TOLERANCE = 1e-9  # for rounding


def _say(event: str, pause: Pause, pids: dict[int, int]) -> None:
    seconds = max(0, pause.seconds)
    cost = f"{seconds:.2f} s = {seconds / pause.pace_before:.1f} steps"
    ranks = "".join(f"{pids.get(rank, '-'):>9}" for rank in range(3))
    print(f"  {event:<38}{cost:<22}{ranks}", flush=True)


def _pids(run: Trial, *ranks: int) -> dict[int, int]:
    return {rank: run.pid(rank) for rank in ranks}


def _disturb(run: Trial) -> bool:
    """Returns whether the ranks that stayed have kept their processes."""
    print(f"  {'':<38}{'cost':<22}{'pid of rank 0, 1 and 2':>27}")
    first = run.pid(0)
    run.train(_CALM_STEPS)
    pause = run.pause_at_change(run.scale("digits", 3))
    grown = _pids(run, 0, 1, 2)
    _say("paceline scale digits --replicas 3", pause, grown)

    pause = run.pause_at_kill(run.kill(grown[0]))
    _say("kill -9 of rank 0; the others go on", pause, _pids(run, 1, 2))
    pause = run.pause_at_change(run.first_of_new_process({first, *grown.values()}))
    whole = _pids(run, 0, 1, 2)
    _say("a new rank 0 joins", pause, whole)

    pause = run.pause_at_change(run.scale("digits", 2))
    shrunk = _pids(run, 0, 1)
    _say("paceline scale digits --replicas 2", pause, shrunk)
    return (first, grown[1], grown[2], whole[0]) == (grown[0], shrunk[1], whole[2], shrunk[0])


def _finish(run: Trial) -> list[float]:
    """Returns the final weights."""
    (run.folder / "hurry").touch()
    if run.launchers[0].wait(run.timeout):
        sys.exit(f"the job has failed; the launcher printed:\n{run.output()}")
    return list(map(float, (run.folder / "weights").read_text().split()))


def main() -> int:
    with trial() as run, trial() as undisturbed:
        launcher = ["paceline", "run", "--name", "digits", "--nnodes", "1:3"]
        print(f"$ {' '.join(launcher)} {_JOB.relative_to(ROOT)} DIR", flush=True)
        began = time.time()
        run.start([*launcher, str(_JOB), str(run.folder)])
        first = run.first(bool)
        print(f"  The first step came after {first.time - began:.1f} s, from pid {first.pid}.")
        have_survived = _disturb(run)
        undisturbed.start(["paceline", "run", str(_JOB), str(undisturbed.folder)])
        (undisturbed.folder / "hurry").touch()
        pairs = zip(_finish(run), _finish(undisturbed), strict=True)
        difference = max(abs(ours - theirs) for ours, theirs in pairs)
        print(f"\nWhat `paceline run` printed:\n{run.output()}")
        steps = run.steps()[-1].number
    is_equal = difference < _TOLERANCE
    print("The survivors kept their processes." if have_survived else "A survivor was RESTARTED.")
    print(
        f"After {steps} steps, the weights {'equal' if is_equal else 'DIFFER FROM'} those of an "
        f"undisturbed run: the largest difference is {difference:.0e}."
    )
    return 0 if have_survived and is_equal else 1


if __name__ == "__main__":
    sys.exit(main())
