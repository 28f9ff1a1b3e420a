"""What the controller does with supervisors that are not who, or not what, it expects."""

import json
import socket

import psutil
import pytest

from harness import alive, manifest
from paceline.home import Home


def first_reply(user, line):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(Home(str(user.home)).supervisor_socket)
        connection.sendall(line + b"\n")
        return connection.makefile().read()


def hello_of(actor):
    return json.loads(psutil.Process(actor["supervisor"]).environ()["PACELINE_SUPERVISOR"])["hello"]


def test_a_credential_is_good_for_its_own_replica_only(user):
    user.apply(manifest("one"), manifest("two"))
    one, two = (hello_of(user.ranks(1, 1, name)[0]) for name in ("one", "two"))
    for hello, why in [
        (two | {"token": one["token"]}, "wrong credential"),
        (two | {"incarnation": 0}, "replaced"),
        (two | {"version": 99}, "protocol version"),
    ]:
        reply = json.loads(first_reply(user, json.dumps({"hello": hello}).encode()))
        assert list(reply) == ["refused"]
        assert why in reply["refused"]
    assert user.finish("two")["round"] == 1


@pytest.mark.parametrize(
    "line", [b"nonsense", b"[]", b'{"hello": 1}', b"[" * 100_000], ids=lambda line: line[:12]
)
def test_a_malformed_message_is_dropped_and_harms_no_job(user, line):
    user.apply(manifest())
    (rank,) = user.ranks(1, 1)
    assert first_reply(user, line) == ""
    assert user.reaches("Running")["round"] == 1
    assert alive(rank["pid"])
