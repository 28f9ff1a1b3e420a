"""The conformance tests must be able to check a back end whose processes are on another machine."""

import ast

import pytest

from harness import ROOT

# Each of these reaches, or returns, a process of this machine.
LOCAL_NAMES = {"psutil", "alive", "supervisor_of", "kill", "killpg"}
LOCAL_METHODS = {"processes", "leader_process", "operator_processes"}


def local_uses(source):
    """Yields the line of each use of a process that does not go through `user.host`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.alias(name=name) | ast.Attribute(ast.Name("os" | "harness"), name):
                is_local = name in LOCAL_NAMES
            case ast.ImportFrom(module=name):
                is_local = name in LOCAL_NAMES
            case ast.Attribute(attr=name):
                is_local = name in LOCAL_METHODS
            case ast.Constant(str(text)):
                is_local = text.startswith("/proc/")
            case _:
                is_local = False
        if is_local:
            yield node.lineno


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/conformance/*.py")), ids=lambda path: path.name
)
def test_processes_are_reached_only_through_the_user(path):
    assert not list(local_uses(path.read_text())), "use user.host in these lines"


@pytest.mark.parametrize(
    "source",
    [
        "import psutil",
        "from psutil import Process",
        "from harness import alive",
        "os.kill(pid, 9)",
        "user.processes()",
        "open(f'/proc/{pid}/maps')",
    ],
)
def test_a_direct_use_would_be_found(source):
    assert list(local_uses(source)) == [1]
