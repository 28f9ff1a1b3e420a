"""Runs a launcher on a training script and reads the script's log of steps."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

SCRIPT = Path(__file__).parents[1] / "examples" / "digits" / "train.py"
_TIMEOUT_SECONDS = 180


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    world: int
    number: int


class Trial:
    """One training run, with its own working directory and state directory."""

    def __init__(self, folder: Path, script: Path) -> None:
        self.folder = folder
        self.script = script
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PACELINE_HOME": str(folder / "home"),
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
        log = self.folder / "steps.log"
        rows = map(str.split, log.read_text().split("\n")[:-1] if log.exists() else [])
        return sorted(Step(float(when), *map(int, rest)) for when, *rest in rows)

    def first(self, wanted: Callable[[Step], bool]) -> Step:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not (found := next(filter(wanted, self.steps()), None)):
            if time.monotonic() > deadline or self.launchers[0].poll() is not None:
                sys.exit(f"training did not continue; the launcher printed:\n{self.output()}")
            time.sleep(0.1)
        return found

    def train(self, steps: int) -> None:
        """Waits until training has made this many more steps."""
        target = self.steps()[-1].number + steps
        self.first(lambda step: step.number >= target)

    def kill(self, rank: int) -> float:
        """Kills a rank, and returns the seconds until the next step is finished."""
        seen = self.steps()
        old = {step.pid for step in seen}
        victim = next(step.pid for step in reversed(seen) if step.rank == rank)
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        return self.first(lambda step: step.pid not in old).time - killed

    def resize(self, world: int, act: Callable[[], object]) -> float:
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
