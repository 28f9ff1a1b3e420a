"""When a supervisor counts as frozen or unreachable, and when a node counts as lost."""

import math

import pytest

from paceline.api.status import Group, Status
from paceline.backends.kubernetes.replicas.runtime import PodRuntime
from paceline.lifecycle.health import node_loss
from paceline.lifecycle.health.liveness import (
    LivenessLimits,
    Moment,
    ReplicaState,
    SupervisorState,
    adoption_deadline,
    assess,
    assess_job,
)
from paceline.lifecycle.inputs import Gone
from paceline.protocol.messages import Exit, Report

LOCAL, CLUSTER = LivenessLimits(), PodRuntime.limits
STALL = [(0, 90)]
ENDED = Gone(Exit(None, 3, 0))


def state(*, connected=False, report=None, reported=False, **facts):
    """A replica whose supervisor was last heard at time 0."""
    supervisor = SupervisorState(report or Report(), reported, 0 if connected else None, 0)
    return ReplicaState(("worker", 0), 1, supervisor, 0, "n1", "pod")._replace(**facts)


@pytest.mark.parametrize(
    ("limits", "connected", "moment", "witnessed", "silent", "unreachable", "recheck"),
    [
        pytest.param(LOCAL, True, Moment(29, 0), 0, False, False, 30, id="quiet"),
        pytest.param(LOCAL, True, Moment(30, 0), 0, True, False, math.inf, id="frozen"),
        pytest.param(LOCAL, False, Moment(30, 0), 0, True, False, math.inf, id="absent"),
        pytest.param(LOCAL, True, Moment(99, 0, STALL), 0, False, False, 120, id="we-stalled"),
        pytest.param(LOCAL, False, Moment(99, 0, (), 98), 0, False, False, 128, id="we-starved"),
        pytest.param(LOCAL, True, Moment(99, 0, (), 98), 0, True, False, math.inf, id="no-excuse"),
        pytest.param(CLUSTER, True, Moment(30, 0), 0, True, False, math.inf, id="pod-frozen"),
        pytest.param(CLUSTER, False, Moment(14, 0), 14, False, False, 15, id="reconnecting"),
        pytest.param(CLUSTER, False, Moment(59, 0), 59, False, True, 60, id="unreachable"),
        pytest.param(CLUSTER, False, Moment(60, 0), 51, True, True, math.inf, id="witnessed"),
        pytest.param(CLUSTER, False, Moment(600, 0), 590, False, True, 610, id="no-witness"),
        pytest.param(
            CLUSTER, False, Moment(99, 0, STALL), 99, False, False, 105, id="leader-stalled"
        ),
    ],
)
def test_silence(limits, connected, moment, witnessed, silent, unreachable, recheck):
    replica, due = assess(state(connected=connected), limits, moment, witnessed)
    assert (replica.silent, "kubectl logs pod" in replica.blocked_reason) == (silent, unreachable)
    assert due == recheck


def test_silence_is_counted_only_while_a_supervisor_runs():
    assert not assess(state(running_since=None), LOCAL, Moment(999, 0))[0].silent
    assert not assess(state(running_since=980), LOCAL, Moment(999, 0))[0].silent


@pytest.mark.parametrize(
    ("facts", "silent", "lost", "blames_node"),
    [
        ({"node_is_lost": True}, True, None, True),
        ({"node_is_lost": True, "is_pinned": True}, False, None, True),
        ({"node_is_lost": True, "has_exited": True}, False, None, True),
        ({"node_is_lost": True, "is_killed": True}, False, True, True),
        ({"node_is_lost": True, "gone": ENDED}, False, False, False),
        ({"is_killed": True, "exit_deadline": 6}, True, None, False),
        ({"is_killed": True, "exit_deadline": 5}, False, True, False),
        ({"exit_deadline": 5}, True, None, False),
    ],
)
def test_a_replica_that_cannot_be_seen_to_end_is_killed_and_then_lost(
    facts, silent, lost, blames_node
):
    replica, _ = assess(state(connected=True, **facts), CLUSTER, Moment(5, 0))
    assert (replica.silent, replica.gone and replica.gone.lost) == (silent, lost)
    assert (replica.disruption_reason == "was lost with its node n1") == blames_node


def test_a_witness_counts_only_against_a_replica_that_the_job_waits_for():
    def is_silent(report, status):
        found, _ = assess_job([state(report=report)], status, CLUSTER, Moment(61, 0), lambda _: 61)
        return found[0].silent

    assert not is_silent(Report(), Status())
    assert is_silent(Report(round=1, state="running"), Status())
    assert is_silent(Report(), Status(round=1, group=Group({"worker": "0"}, 1, port=1, since=0)))


@pytest.mark.parametrize(
    ("facts", "last_return", "deadline"),
    [
        ({"reported": True}, 0, -math.inf),
        ({"running_since": None}, 0, -math.inf),
        ({"node_is_lost": True}, 0, -math.inf),
        ({}, 0, 110),
        ({}, 120, 123),
        ({}, 200, 150),
    ],
)
def test_how_long_a_new_controller_waits(facts, last_return, deadline):
    assert adoption_deadline([state(**facts)], CLUSTER, 100, last_return) == deadline


@pytest.mark.parametrize(
    ("silence", "failed_probes", "has_witness", "is_lost"),
    [
        pytest.param((3, 5, True, True), 3, True, True, id="witnessed"),
        pytest.param((2, 99, True, True), 2, True, False, id="too-few-probes"),
        pytest.param((3, 5, True, False), 3, True, False, id="never-answered"),
        pytest.param((3, 12.5, True, True), 3, False, False, id="late-renewal"),
        pytest.param((3, 13.5, True, True), 3, False, True, id="missed-renewal"),
        pytest.param((14, -99, True, True), 14, False, True, id="node-clock-ahead"),
        pytest.param((99, None, True, True), 99, False, False, id="no-lease"),
        pytest.param((21, 99, False, False), 21, True, False, id="firewall"),
        pytest.param((23, 23, False, False), 23, False, True, id="firewall-and-overdue"),
    ],
)
def test_when_a_node_is_lost(silence, failed_probes, has_witness, is_lost):
    silence = node_loss.Silence(*silence)
    assert node_loss.is_lost(silence, failed_probes, has_witness=has_witness) == is_lost
