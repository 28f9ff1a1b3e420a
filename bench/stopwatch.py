"""Runs a launcher on a training script and reads the script's log of steps."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from bench import step_log
from bench.step_log import Pause, Step

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "examples" / "digits" / "train.py"
_T = TypeVar("_T")


class Trial:
    """One training run, with its own working directory and state directory."""

    timeout = 180.0  # seconds, for each wait

    def __init__(self, folder: Path, script: Path) -> None:
        self.folder = folder
        self.script = script
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PACELINE_HOME": str(folder / "home"),
            "PYTHONPATH": str(ROOT),  # the jobs import bench.step_log
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            # PyTorch asks DNS for the name of its loopback address. This stops that lookup.
            "RES_OPTIONS": "attempts:0",
            "TORCH_CPP_LOG_LEVEL": "ERROR",
        }
        self.launchers: list[subprocess.Popen[bytes]] = []

    def launch(self, launcher: Sequence[str], steps: int = 10**6) -> subprocess.Popen[bytes]:
        return self.start([*launcher, str(self.script), str(self.folder), str(steps)])

    def launch_job(self, name: str, spec: Mapping[str, object]) -> None:
        job = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob", "metadata": {"name": name}}
        (path := self.folder / "job.json").write_text(json.dumps({**job, "spec": spec}))
        self.start(["paceline", "run", "-f", str(path)])

    def start(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with (self.folder / "output").open("ab") as log:
            process = subprocess.Popen(
                command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.launchers.append(process)
        return process

    def paceline(self, *arguments: str) -> str:
        command = ["paceline", *arguments]
        return subprocess.check_output(command, env=self.env, text=True)

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def steps(self) -> list[Step]:
        return step_log.Reader(self.folder).new_steps()

    def pid(self, rank: int) -> int:
        return next(step.pid for step in reversed(self.steps()) if step.rank == rank)

    def wait(self, find: Callable[[], _T | None], seconds_between: float = 0.1) -> _T:
        deadline = time.monotonic() + self.timeout
        while not (found := find()):
            if time.monotonic() > deadline or self.launchers[0].poll() is not None:
                sys.exit(f"training did not continue; the launcher printed:\n{self.output()}")
            time.sleep(seconds_between)
        return found

    def first(self, wanted: Callable[[Step], bool]) -> Step:
        # Parsing the whole log at every poll would take CPU time from the ranks.
        log = step_log.Reader(self.folder)
        return self.wait(lambda: next(filter(wanted, log.new_steps()), None))

    def first_of_new_process(self, old: Container[int]) -> Step:
        return self.first(lambda step: step.pid not in old)

    def train(self, steps: int) -> None:
        """Waits until training has made this many more steps."""
        target = self.steps()[-1].number + steps
        self.first(lambda step: step.number >= target)

    def kill(self, pid: int) -> float:
        """Kills a rank's process, and returns the time at which it did."""
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        return killed

    def scale(self, job: str, world: int) -> Step:
        """Resizes a job with one rank in each replica, and returns the new group's first line."""
        began = time.time()
        self.paceline("scale", job, f"--replicas={world}")
        return self.first(lambda step: step.world == world and step.time > began)

    def pause_at_kill(self, killed: float) -> Pause:
        self._train_past(killed)
        return step_log.pause_at_kill(self.steps(), killed)

    def pause_at_change(self, first: Step) -> Pause:
        self._train_past(first.time)
        return step_log.pause_at_change(self.steps(), first)

    def _train_past(self, moment: float) -> None:
        furthest = max(step.number for step in self.steps() if step.time <= moment)
        self.first(lambda step: step.number >= furthest + step_log.STEPS_AFTER_PAUSE)

    # These two are for a script without paceline.train, all of whose ranks start again.

    def restart_at_kill(self, rank: int) -> float:
        """Kills a rank, and returns the seconds until a new process finishes a step."""
        old = {step.pid for step in self.steps()}
        killed = self.kill(self.pid(rank))
        return self.first_of_new_process(old).time - killed

    def restart_at_resize(self, world: int, act: Callable[[], object]) -> float:
        """Resizes, and returns the seconds between the last old step and the first new step."""
        began = time.time()
        act()
        after = self.first(lambda step: step.world == world and step.time > began)
        return after.time - max(step.time for step in self.steps() if step.time < after.time)

    def close(self) -> None:
        for launcher in self.launchers:
            if launcher.poll() is None:
                family = psutil.Process(launcher.pid).children(recursive=True)
                launcher.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    launcher.wait(20)
                launcher.kill()
                for process in family:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        self.paceline("controller", "stop")


@contextlib.contextmanager
def trial(script: Path = SCRIPT) -> Iterator[Trial]:
    with (
        tempfile.TemporaryDirectory(prefix="paceline-trial-") as folder,
        contextlib.closing(Trial(Path(folder), script)) as run,
    ):
        yield run
