"""Trains on digits with real DDP, while a rank is killed and the job grows and shrinks."""

import sys
import time

from bench.stopwatch import Trial, trial

_STEPS = 1500


def _say(event: str, cost: str) -> None:
    print(f"  {event:<38}{cost}", flush=True)


def _repeated(run: Trial) -> str:
    """Describes how many steps rank 0 repeated after its latest restart."""
    steps = [step for step in run.steps() if step.rank == 0]
    at = next(at for at, step in enumerate(steps) if step.pid == steps[-1].pid)
    return f"steps repeated: {steps[at - 1].number + 1 - steps[at].number}"


def main() -> int:
    with trial() as run:
        launcher = ["paceline", "run", "--name", "digits", "--nnodes", "1:3", "--max-restarts", "3"]
        print(f"$ {' '.join(launcher)} examples/digits/train.py", flush=True)
        began = time.time()
        job = run.launch(launcher, _STEPS)
        _say("first step, on 1 rank", f"after {run.first(bool).time - began:.1f} s")

        def scale(size: int, event: str) -> None:
            run.train(50)
            pause = run.resize(size, lambda: run.paceline("scale", "digits", f"--replicas={size}"))
            run.train(1)
            _say(event, f"paused {pause:.2f} s, {_repeated(run)}")

        scale(3, "paceline scale digits --replicas 3")
        run.train(50)
        recovery = run.kill(0)
        run.train(1)
        _say("kill -9 of rank 0", f"back in {recovery:.2f} s, {_repeated(run)}")
        scale(2, "paceline scale digits --replicas 2")
        job.wait()
        print(f"\nWhat `paceline run` printed:\n{run.output()}", end="")
        return job.returncode


if __name__ == "__main__":
    sys.exit(main())
