"""Callers that speak to a real controller's sockets by hand."""

import contextlib
import json
import socket

from harness import TIMEOUT, alive, manifest, supervisor_of
from paceline.home import Home
from paceline.protocol.messages import IDENTITY_VARIABLE, encode

SLEEPER = {
    "framework": "generic",
    "command": ["sleep", "600"],
    "policy": {"backoffLimit": -1},
    "spec": {"monitor": {"failFast": False}},
}


def connect(user, which="supervisor_socket"):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(getattr(Home(str(user.home)), which))
    connection.settimeout(TIMEOUT)
    return connection


def credential(user, name):
    """The hello of the job's supervisor, which is frozen, or it would take its place back."""
    user.reaches("Running", name)
    supervisor = supervisor_of(user, "worker", name=name)
    supervisor.suspend()
    return supervisor, encode(
        {"hello": json.loads(supervisor.environ()[IDENTITY_VARIABLE])["hello"]}
    )


def release(*supervisors):
    for supervisor in supervisors:
        if alive(supervisor.pid):
            supervisor.kill()


def question(id_):
    return encode({"question": {"id": id_, "topic": "", "rank": 0, "round": 0, "body": None}})


def is_served(connection, lines):
    """Whether the controller has taken all of these, and still answers."""
    with contextlib.suppress(ConnectionError):
        connection.sendall(lines + question(-77))
        return any(line.startswith(b'{"answer":{"id":-77,') for line in connection.makefile("rb"))
    return False


def start_bystander(user):
    user.apply(manifest("bystander", policy={"backoffLimit": -1}))
    user.ranks(1, 1, "bystander")


def bystander_recovers(user):
    before = user.reaches("Running", "bystander")
    (rank,) = user.ranks(before["round"], 1, "bystander")
    user.tell(rank, "os._exit(3)")
    after = user.reaches("Running", "bystander", round=before["round"] + 1)
    assert after["counts"] == before["counts"] | {"failures": before["counts"]["failures"] + 1}


def assert_untroubled(user):
    for job in user.jobs():
        assert job["status"]["reason"] != "ControllerError", job["status"]["message"]
        assert len(json.dumps(job["status"], allow_nan=False)) < 32 << 10
