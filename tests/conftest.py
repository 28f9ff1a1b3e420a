import gc
import itertools
import os
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite(
    "harness",
    "cluster_harness",
    "ddp_job",
    "example_jobs",
    "foreign_jobs",
    "lossless_job",
    "simulation",
)

from harness import User, stop_controller  # noqa: E402

# A shell ignores it for what it runs in the background, and the tests' commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    yield home
    stop_controller(home)


def pytest_addoption(parser):
    parser.addoption("--context", help="run jobs on this cluster, where Paceline is installed")
    parser.addoption("--all", action="store_true", help="also the tests that are marked `once`")
    parser.addoption("--no-skips", action="store_true", help="only an `extra` test may be skipped")


def pytest_configure(config):
    # Linux divides the processor among sessions, and every replica is a session. In one session,
    # all workers together would get the share of one replica, and would fall behind their jobs.
    if hasattr(config, "workerinput"):
        os.setsid()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make much that lasts and little garbage, and every worker repeats them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def slow_first(items, workers):
    """Each worker begins with an equal, consecutive part of the list. Slow tests head each part."""
    slow = [item for item in items if item.get_closest_marker("slow")]
    rest = (item for item in items if not item.get_closest_marker("slow"))
    ordered = []
    for worker in range(workers):
        size, head = (len(items) - len(ordered)) // (workers - worker), slow[worker::workers]
        ordered += [*head, *itertools.islice(rest, max(size - len(head), 0))]
    return [*ordered, *rest]


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    other = "local" if config.getoption("context") else "cluster"

    def is_left_out(item):
        once = None if config.getoption("all") else item.get_closest_marker("once")
        return item.get_closest_marker(other) or (once and once.args == (other,))

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]
    if worker := getattr(config, "workerinput", None):
        items[:] = slow_first(items, worker["workercount"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (
        report.skipped
        and item.config.getoption("no_skips")
        and not item.get_closest_marker("extra")
    ):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture
def user(request, shared_home, tmp_path):
    """Shares a controller with other tests, which saves starting one."""
    if context := request.config.getoption("context"):
        from cluster_harness import ClusterUser

        user = ClusterUser(context, shared_home, tmp_path)
    else:
        user = User(shared_home, tmp_path)
    user.forks = not request.node.get_closest_marker("installed_command")
    yield user
    user.leave()


@pytest.fixture
def owner(tmp_path):
    """Has a controller to itself, to kill or to configure."""
    owner = User(tmp_path / "home", tmp_path)
    yield owner
    try:
        owner.leave()
    finally:
        stop_controller(owner.home)
