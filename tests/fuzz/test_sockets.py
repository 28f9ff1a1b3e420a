"""A real controller bears whatever comes to its two sockets, and goes on recovering other jobs."""

import contextlib
import json
import re
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from fuzz.callers import (
    SLEEPER,
    assert_untroubled,
    bystander_recovers,
    connect,
    credential,
    is_served,
    question,
    release,
    start_bystander,
)
from fuzz.messages import sound, spoiled
from fuzz.mutation import spoil
from fuzz.trials import fuzz
from queue_objects import ours

from harness import TIMEOUT, manifest, scale_request, stop_controller
from paceline.backends.standalone.api import MAX_REQUEST_BYTES
from paceline.home import API_VERSION, Home
from paceline.protocol.messages import MAX_MESSAGE_BYTES, encode


@pytest.fixture
def host(owner):
    """Has a job that nobody meddles with, and must end with the controller that it began with."""
    start_bystander(owner)
    pid = owner.controller_pid()
    yield owner
    assert owner.controller_pid() == pid


def log_of(user):
    return Path(Home(str(user.home)).controller_log).read_text()


def test_spoiled_messages(host):
    def take_over():
        host.apply(manifest(**SLEEPER), flags=["--replace"])
        return credential(host, "job")

    def trial(rng):
        nonlocal supervisor, hello
        status = host.status()
        if not supervisor.is_running() or "completionTime" in status:
            release(supervisor)
            supervisor, hello = take_over()
        first = hello if rng.random() < 0.9 else spoiled(rng, json.loads(hello))
        lines = [spoiled(rng, sound(rng, status["round"])) for _ in range(2)]
        with connect(host) as connection:
            served = is_served(connection, b"".join([first, *lines]))
        assert_untroubled(host)
        return served

    supervisor, hello = take_over()
    try:
        fuzz(100, trial)
    finally:
        release(supervisor)
    bystander_recovers(host)
    assert "Traceback" not in log_of(host)


def requests(namespace, folder):
    """But for `stop`, and for what could have the controller open a port or call an address."""
    job, queue = {"namespace": namespace, "name": "job"}, ours("Queue", "team")
    more = scale_request("more", replicas=1)
    more["metadata"]["namespace"] = namespace
    submission = {"cwd": str(folder), "env": {"A": "b"}, "inherited": {"nice": 0}, "mounts": {}}
    commands = {kind: {} for kind in ("Suspend", "Resume")}
    commands |= {kind: {"token": "a"} for kind in ("Restart", "DumpStacks")}
    commands["Scale"] = {"role": "worker", "replicas": 1}
    commands["InjectFault"] = {"role": "worker", "signal": "SIGCONT", "token": "a"}
    return [
        ("status", {}),
        ("queue_status", {}),
        ("list_queue_objects", {}),
        ("configure", {"capacity": "cpu=4", "scheduling": {}}),
        ("list", {"namespace": namespace}),
        ("list", {"namespace": None, "since": ""}),
        ("get", job),
        ("watch", job | {"after": 0}),
        ("record", job | {"record": "history"}),
        *(("command", job | {"kind": kind, "fields": each}) for kind, each in commands.items()),
        ("submit", {"id": "a", "jobs": [manifest(**SLEEPER)], "submission": submission}),
        (
            "apply_scale_requests",
            {"id": "a", "requests": [more], "mode": "apply", "dry_run": False},
        ),
        ("list_scale_requests", job),
        ("delete_scale_request", {"uid": "a"}),
        (
            "apply_queue_objects",
            {"objects": [{"native": queue, "written": queue}], "dry_run": False},
        ),
        ("delete_queue_object", {"uid": "a"}),
    ]


def test_spoiled_requests(owner):
    def trial(rng):
        call, arguments = rng.choice(requests(owner.namespace, owner.folder))
        request = {"version": API_VERSION, "call": call, "arguments": arguments}
        if call == "submit":  # a spoiled command must never be run
            arguments = spoil(rng, arguments) | {"dry_run": True}
            line = encode(request | {"arguments": arguments})
        else:
            line = spoiled(rng, request)
        with connect(owner, "api_socket") as connection:
            connection.sendall(line)
            reply = json.loads(connection.makefile("rb").readline())
        assert_untroubled(owner)
        assert reply.keys() & {"result", "error"}
        return "result" in reply

    owner.apply(manifest(**SLEEPER))
    pid = owner.controller_pid()
    fuzz(200, trial)
    assert owner.controller_pid() == pid
    stop_controller(owner.home)
    assert owner.names() == ["job"], "nothing was stored that keeps the next one from starting"


def is_dropped(connection, pieces):
    """Whether the controller hangs up before it has been sent all of these."""
    with connection:
        try:
            for piece in pieces:
                connection.sendall(piece)
        except ConnectionError:
            return True
    return False


def dribble(*first):
    """A line that never ends, and then a byte now and again."""
    yield from first
    for _ in range(5 * TIMEOUT):
        time.sleep(0.2)
        yield b" "


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_rude_callers_are_dropped_while_another_job_recovers(host):
    names = ["large", "slow", "deaf", "flood"]
    host.apply(*(manifest(name, **SLEEPER) for name in names))
    supervisors, (large, slow, deaf, flood) = zip(
        *(credential(host, n) for n in names), strict=True
    )
    pid, filler = host.controller_pid(), b" " * (1 << 20)
    before = peak_memory(pid)
    flooding, recovered = threading.Event(), threading.Event()

    def reports():
        """Each as dear to read as one can be."""
        exits = [{"rank": 0, "code": 0, "time": 0, "asked": True}] * 20_000
        line = encode({"report": {"ready": True, "round": 1, "state": "running", "exits": exits}})
        yield flood
        while not recovered.is_set():
            yield line
            flooding.set()

    callers = {
        "a long hello": (connect(host), [filler] * 2),
        "a slow hello": (connect(host), dribble(b"{")),
        "a long message": (connect(host), [large, *[filler] * 2 * (MAX_MESSAGE_BYTES >> 20)]),
        "a slow message": (connect(host), dribble(slow, filler)),
        "never reading": (connect(host), [deaf, *[question(10**4000)] * 1900]),
        "a long request": (connect(host, "api_socket"), [filler] * 3 * (MAX_REQUEST_BYTES >> 20)),
    }
    watch = {"namespace": host.namespace, "name": "bystander", "after": 0}
    with connect(host, "api_socket") as unread, ThreadPoolExecutor(len(callers) + 1) as pool:
        unread.sendall(encode({"version": API_VERSION, "call": "watch", "arguments": watch}))
        try:
            dropped = {name: pool.submit(is_dropped, *each) for name, each in callers.items()}
            flooder = pool.submit(is_dropped, connect(host), reports())
            assert flooding.wait(TIMEOUT)
            bystander_recovers(host)
        finally:
            recovered.set()
        assert not flooder.result(), "the flood lasted until the other job had recovered"
        assert {name for name, each in dropped.items() if each.result()} == callers.keys()
    release(*supervisors)
    assert peak_memory(pid) - before < 200 << 20
    assert "Traceback" not in log_of(host)


def test_a_crowd_of_silent_callers_keeps_no_supervisor_out(host):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    controller = psutil.Process(host.controller_pid())
    with contextlib.ExitStack() as crowd:
        for _ in range(3000):
            crowd.enter_context(connect(host)).sendall(b'{"hello"')
        with connect(host) as last:
            assert not is_served(last, b"[]\n")
        assert controller.num_fds() < 2500
        host.apply(manifest(**SLEEPER))
        host.reaches("Running")


def test_a_supervisor_gets_its_orders_again_after_an_impostor_has_left(host):
    supervisor, hello = credential(host, "bystander")
    with connect(host) as connection:
        assert is_served(connection, hello)
    supervisor.resume()
    bystander_recovers(host)
