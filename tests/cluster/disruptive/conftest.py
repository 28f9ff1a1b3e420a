import os
import shlex
import subprocess

import pytest


class Machines:
    """Switches and cables of the cluster that `tools/cluster` has started."""

    def __init__(self):
        self._command = shlex.split(os.environ["PACELINE_TEST_CLUSTER"])
        self._undo = {}

    def __call__(self, *part_and_verb):
        *part, verb = map(str, part_and_verb)
        subprocess.run([*self._command, *part, verb], check=True)
        self._undo[*part] = {"stop": "start", "cut": "mend"}.get(verb)

    def restore(self):
        for part, verb in list(self._undo.items()):
            if verb:
                self(*part, verb)


@pytest.fixture
def machines(user):
    """Puts all back before the user leaves, and waits until the next test can count on it."""
    machines = Machines()
    yield machines
    machines.restore()
    user.kubectl("uncordon", "node-2")
    user.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=90s")
    user.await_operator()
