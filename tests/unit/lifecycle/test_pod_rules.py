"""The steps for one pod, and what follows when pods are refused."""

from copy import deepcopy
from dataclasses import astuple, replace

import pytest
from unit.backends.test_cluster_objects import JOB, RUNNING, pod

from paceline.api.status import Grant, Group, Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import job_object
from paceline.lifecycle import decide
from paceline.lifecycle.health.liveness import LivenessLimits, Moment, SupervisorState, assess
from paceline.lifecycle.pods.refusals import Refusals
from paceline.lifecycle.pods.replica import Creation, PodReplica
from paceline.lifecycle.pods.steps import (
    JobFacts,
    Step,
    deletion_grace,
    gates_to_open,
    next_pod_steps,
)
from paceline.lifecycle.replica_actions import Dismiss
from paceline.lifecycle.rounds.directives import Directive, rendezvous_addresses
from paceline.protocol.messages import Exit

POD = pod(RUNNING)
UNWRAPPED = replace(POD, rank=0, round=1)
ENDED = replace(POD, running=False, exit=Exit(None, 0, 0))
UPLOADING = replace(ENDED, writing_sidecar="s3")
PENDING = replace(POD, running=False, node="", avoided_nodes=("n2",))
RUN, STOP, PREPARE = ({"verb": verb, "round": 1} for verb in ("run", "stop", "prepare"))
CONNECTED = SupervisorState(connected_since=0)
QUOTA = (
    'pods "a" is forbidden: exceeded quota: few, requested: pods=1, used: pods=1, limited: pods=1'
)


def replica(index=0, *, supervised=True, **fields):
    return PodReplica(("worker", index), 1, supervised, **fields)


def unwrapped(index=0, **fields):
    return replica(index, supervised=False, **fields)


def plan(**role):
    job = JOB | {"spec": {"roles": {"worker": {"image": "i", "replicas": 2, **role}}}}
    return job_object.cluster_plan(job_object.read_job(job), Requests())


@pytest.mark.parametrize(
    ("given", "job", "steps", "recheck"),
    [
        (replica(), {}, "CREATE", None),
        (replica(), {"is_refused": True}, "", None),
        (replica(), {"knows_flavors": False}, "", 10.1),
        (replica(creation=Creation(not_before=12)), {}, "", 12),
        (replica(fence=True), {}, "", None),
        (replica(forget=True), {}, "FORGET", None),
        (unwrapped(order=PREPARE), {}, "", None),
        (unwrapped(order=RUN), {}, "CREATE", None),
        (replica(pod=POD), {}, "", None),
        (replica(pod=POD), {"authority": "new"}, "UPDATE_AUTHORITY", None),
        (replica(pod=POD, fence=True, dismiss_by=20), {}, "FENCE", None),
        (replica(pod=POD, fence=True, vanished=True), {}, "", None),
        (replica(pod=POD, dismiss_by=20), {}, "DELETE", None),
        (replica(pod=POD, dismiss_by=20, supervisor=CONNECTED), {}, "", 20),
        (replica(pod=POD, dismiss_by=10, supervisor=CONNECTED), {}, "DELETE", None),
        (replica(pod=ENDED, dismiss_by=10), {}, "", None),
        (replica(pod=ENDED, release=True), {"is_final": True}, "RELEASE STOP_SIDECARS", None),
        (replica(pod=UPLOADING), {"is_final": True, "sidecars_until": 11}, "", 11),
        (replica(pod=UPLOADING), {"is_final": True, "sidecars_until": 10}, "STOP_SIDECARS", None),
        (replica(pod=PENDING), {"avoided_nodes": {"n2"}}, "", None),
        (replica(pod=PENDING), {}, "DELETE", None),
        (replica(pod=POD, sandbox_pending_since=8), {}, "", 13),
        (replica(pod=POD, sandbox_pending_since=5), {}, "READ_EVENTS", None),
        (replica(pod=POD, creation=Creation(lacks_credential=True)), {}, "DELETE", None),
        (unwrapped(pod=UNWRAPPED, order=RUN, open_gate=True), {}, "OPEN_GATE", None),
        (unwrapped(pod=UNWRAPPED, order=STOP), {}, "STOP_UNWRAPPED", None),
        (unwrapped(pod=UNWRAPPED, order=PREPARE), {}, "STOP_UNWRAPPED", None),
        (unwrapped(pod=replace(UNWRAPPED, deletion_grace=5), order=RUN), {}, "FOLLOW_LOG", None),
    ],
)
def test_next_steps(given, job, steps, recheck):
    expected = tuple(Step[name] for name in steps.split())
    assert next_pod_steps(given, JobFacts(**job), 10) == (expected, recheck)


def test_a_pod_that_has_ended_stays_so_when_its_kubelet_writes_an_older_view():
    watched = replica()
    watched.update(POD, 0)
    assert not watched.state((), 0, final=False).gone
    failed = {"phase": "Failed", "reason": "Terminated", "message": "shutdown"}
    watched.update(pod(RUNNING | failed), 1)
    watched.update(POD, 2)
    state = watched.state((), 0, final=False)
    assert state.gone.lost
    assert state.disruption_reason == "was ended by node-1 (Terminated: shutdown)"


def test_an_unwrapped_replica_serves_one_round_whether_or_not_it_is_observed():
    watched = unwrapped()
    before = deepcopy(astuple(watched))
    assert watched.state((), 0, final=False).report.ready
    assert astuple(watched) == before
    watched.take_order(RUN)
    watched.take_order(PREPARE)
    state = watched.state((), 0, final=False)
    assert state.gone and not state.report.ready


def test_unwrapped_pods_start_only_when_all_are_at_the_gate():
    status = Status(group=Group({"worker": "0-1"}, 1, port=1, since=0))
    first, second = unwrapped(0, pod=replace(UNWRAPPED, at_gate=True)), unwrapped(1, pod=PENDING)
    replicas = {each.slot: each for each in (first, second)}
    assert gates_to_open(status, replicas) == []
    second.pod = first.pod
    assert set(gates_to_open(status, replicas)) == {first, second}


@pytest.mark.parametrize(
    ("role", "message", "has_run", "gives_up"),
    [
        ({}, QUOTA, False, True),
        ({}, QUOTA, True, False),
        ({"minReplicas": 1, "maxReplicas": 2}, QUOTA, False, False),
        ({}, 'pods "a" is forbidden: violates PodSecurity', False, False),
    ],
)
def test_a_job_gives_up_its_pods_only_if_a_quota_keeps_it_from_starting(
    role, message, has_run, gives_up
):
    refusals, replicas = Refusals(), [replica(0, pod=POD), replica(1)]
    status = Status(group=Group({"worker": "0-1"}, 1, port=1, since=0, running=has_run))
    for is_second in (False, True):
        refusals.note_refusal(replicas[1], 403, message, 0)
        refusals.begin_shortage(replicas[1], plan(command=["true"], **role), status, replicas)
        assert bool(refusals.shortage) == (is_second and gives_up)
    assert not refusals.invalid


def test_only_one_replica_of_a_refused_role_tries_again():
    refusals, first, second = Refusals(), replica(0), replica(1)
    refusals.note_refusal(first, 422, 'Pod "a" is invalid: spec.x: Required value', 0)
    assert refusals.invalid == "spec.roles.worker.template: spec.x: Required value"
    assert (refusals.share(first), refusals.share(second)) == (False, True)
    assert second.creation.refusal == "its pod was refused: spec.x: Required value"
    first.update(POD, 1)
    assert refusals.end_retry(first) and not refusals.share(second)


def test_the_lifecycle_dismisses_the_pods_of_a_job_that_lacks_quota():
    def dismissals(*replicas, is_short=True):
        states = [each.state((), 0, final=False, is_quota_short=is_short) for each in replicas]
        seen = [assess(each, LivenessLimits(), Moment(0, 0))[0] for each in states]
        return decide(plan(command=["true"]), Status(), Grant({"worker": 2}), seen, 0).actions

    assert dismissals(replica(0, pod=POD), replica(1)) == [Dismiss(("worker", 0), within=0)]
    assert dismissals(replica(0, pod=POD), replica(1), is_short=False) == []
    assert dismissals(replica(0, pod=POD, dismiss_by=0), replica(1)) == []


@pytest.mark.parametrize("has_reported", [False, True])
def test_a_pod_counts_as_rejected_if_it_is_lost_before_its_first_report(has_reported):
    failed = pod({"phase": "Failed", "reason": "OutOfcpu", "message": "the node is full"})
    watched = replica(pod=failed, supervisor=SupervisorState(has_reported=has_reported))
    assert watched.state((), 0, final=False).gone.rejected != has_reported


@pytest.mark.parametrize(
    ("role", "addresses", "expected"),
    [
        ({"command": ["true"]}, ["a", "b"], {0: "b", 1: "b"}),
        ({"command": ["true"]}, ["a", ""], {}),
        ({}, ["", ""], {1: "$(PACELINE_POD_IP)"}),
    ],
)
def test_the_first_in_rank_order_hosts_the_rendezvous(role, addresses, expected):
    status = Status(group=Group({"worker": "0-1"}, 1, port=1, since=0))
    found = {("worker", i): Directive("run", 1, {"group_rank": 1 - i}, 1, 0) for i in (0, 1)}
    hosts = rendezvous_addresses(plan(**role), status, found, lambda slot: addresses[slot[1]])
    assert {index: host for (_, index), host in hosts.items()} == expected


def test_only_a_sidecar_that_uploads_and_has_no_successor_gets_the_pods_grace_period():
    assert deletion_grace(UPLOADING, is_replaced=False) is None
    assert deletion_grace(UPLOADING, is_replaced=True) == 5
    assert deletion_grace(ENDED, is_replaced=False) == 5
