"""Runs an example, and watches it from outside, as its script is stock."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import psutil
import pytest
import yaml

from harness import ROOT, until

TRUTH = [2, -3, 0.5, 1]  # of those that fit a linear model
_LIBRARIES = {
    "jax": "libjax_common",
    "paddle": "libpaddle",
    "tensorflow": "libtensorflow_framework",
    "xgboost": "libxgboost",
}
# For a test that runs a second job beside its first, which only locally proves anything.
BESIDE = [
    pytest.param(True, marks=pytest.mark.local),
    pytest.param(False, marks=pytest.mark.cluster),
]


class Example:
    def __init__(self, user, path, name="job", environment=None):
        """`manifest` may be changed until `start`."""
        source = ROOT / "examples" / path
        self.manifest = yaml.safe_load(source.read_text().replace(", out", f", out-{name}"))
        self.manifest["metadata"]["name"] = name
        self.roles = self.manifest["spec"]["roles"]
        self._user, self._name, self._framework = user, name, self.manifest["spec"]["framework"]
        self._log = user.folder / f"{name}.log"
        for script in source.parent.glob("*.py"):
            shutil.copy(script, user.folder)
        user.use(environment or self._framework)

    def endless(self):
        """For a script that can be told to `stop`, so that no test has to race with its end."""
        for role in self.roles.values():
            role["command"][-1] = "1000000"
        return self

    def stop(self):
        self._user.write(f"out-{self._name}/stop", "")

    def start(self):
        self._user.apply(self.manifest)
        self._follower = self._user.start("logs", self._name, "-f", into=self._log.name)
        return self

    def output(self):
        return self._log.read_text()

    def steps(self, by=""):
        """Each step's number and loss, in the order in which they were printed."""
        found = re.findall(rf"{by}step (\d+), loss (\S+)\n", self.output())
        return [(int(step), float(loss)) for step, loss in found]

    def goes_on(self, steps, by=""):
        """Waits until so many more steps have been done."""
        wanted = max(self.steps(by), default=[0])[0] + steps
        self._until(lambda: max(self.steps(by), default=[0])[0] >= wanted)

    def rank(self, role, index=0):
        """Its warm parent and standby have the same variables, but talk to no peer."""
        wanted = {"PACELINE_JOB": self._name, "PACELINE_ROLE": role, "PACELINE_INDEX": str(index)}

        def find():
            for process in self._user.processes():
                with contextlib.suppress(psutil.Error):
                    is_own = wanted.items() <= process.environ().items()
                    if is_own and self.parentage(process) and _uses_tcp(process):
                        return process
            return None

        return self._until(find)

    def parentage(self, process):
        """Where the framework lies in memory. That is random, so only forks of one parent agree."""
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            return next((m.split()[0] for m in maps if _LIBRARIES[self._framework] in m), None)

    def ends(self):
        """Returns the status, once all output is in."""
        self._until(lambda: self._follower.poll() is not None)
        return self._user.reaches("Succeeded", self._name)

    def succeeds(self, forked=True):
        """Returns the status, once what was learned has been checked."""
        status = self.ends()
        learned = re.findall(r"learned (\[.*\])", self.output())
        assert learned, self.output()
        assert all(json.loads(each) == pytest.approx(TRUTH, abs=1e-3) for each in learned)
        assert not (forked and self.warm_start_notes())
        return status

    def warm_start_notes(self):
        """Every step down from a warm fork is announced."""
        return re.findall(
            r".*(?:start cold|standby|library again|again in every round|starting again).*",
            self.output(),
        )

    def _until(self, condition):
        def state():
            return f"{self._user.status(self._name)}\n{self.output()[-4000:]}"

        def met():
            ended = self._follower.poll() is not None
            found = condition()
            assert found or not ended, state()
            return found

        return until(met, state, pause=0.1)


def _uses_tcp(process):
    """Works across network namespaces, which psutil's connections do not."""
    proc = Path(f"/proc/{process.pid}")
    with contextlib.suppress(OSError):
        held = {str(fd.readlink()) for fd in (proc / "fd").iterdir()}
        tables = [table for table in (proc / "net/tcp", proc / "net/tcp6") if table.exists()]
        rows = [line.split() for table in tables for line in table.read_text().splitlines()]
        return any(f"socket:[{row[9]}]" in held for row in rows)
    return False
