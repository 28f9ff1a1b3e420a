"""What the operator makes of pods and jobs that others have written to."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from paceline.api.status import Group, Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.endpoint import Endpoint
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.job_pods import Crew
from paceline.backends.kubernetes.replicas.pod_control import digest
from paceline.backends.kubernetes.replicas.pod_info import sight
from paceline.backends.kubernetes.replicas.pod_replica import Member
from paceline.backends.kubernetes.replicas.runtime import Fleet
from paceline.controller.workqueue import JobQueue
from paceline.supervisor.protocol import Report

JOB = {
    "metadata": {"name": "job", "namespace": "default", "uid": "u"},
    "spec": {"roles": {"worker": {"image": "i", "command": ["true"]}}},
}
RUNNING = {"phase": "Running", "containerStatuses": [{"name": "main", "state": {"running": {}}}]}


def pod(status):
    site = pod_spec.Site("", "image", ["host"], 1)
    draft = pod_spec.Draft(
        job_object.read_job(JOB), job_object.Owner.of(JOB), ("worker", 0), 1, site, "", ()
    )
    made = draft.supervised("", "")
    made["metadata"]["uid"], made["spec"]["nodeName"] = "p", "node-1"
    return sight(made | {"status": status})


def test_a_pod_that_has_ended_stays_so_when_its_kubelet_writes_an_older_view():
    member = Member(("worker", 0), 1, supervised=True)
    member.see(pod(RUNNING))
    assert not member.observed(set(), final=False).gone
    member.see(pod(RUNNING | {"phase": "Failed", "reason": "Terminated", "message": "shutdown"}))
    member.see(pod(RUNNING))
    replica = member.observed(set(), final=False)
    assert replica.gone.lost and replica.fate == "was ended by node-1 (Terminated: shutdown)"


def test_an_annotation_that_lists_indexes_without_end_counts_as_absent():
    def vacant(runs):
        notes = {"annotations": {conventions.VACANT: f'{{"worker": "{runs}"}}'}}
        return job_object.read_requests(JOB | {"metadata": JOB["metadata"] | notes}).vacant

    assert vacant("1,3-4") == {"worker": "1,3-4"}
    assert vacant(",".join(["0-99999"] * 100)) == {}


def empty_fleet():
    site, turns = pod_spec.Site("", "image", ["host"], 1), JobQueue(1)
    turns.add_after = lambda uid, seconds: None
    return Fleet(None, None, [], site, authority=None, turns=turns, job_of=None)


def crew_of(name, namespace):
    job = job_object.read_job(JOB)
    plan = job_object.cluster_plan(job, Requests())
    return Crew(job_object.Owner(namespace, name, name), None, job, plan, Status(), "")


def crew_with_one_absent(report):
    absent = Member(("worker", 0), 1, True, pod(RUNNING), report=report)
    crew, absent.heard = crew_of("job", "default"), time.monotonic() - 61
    crew.members[absent.slot] = absent
    return crew, absent


@pytest.mark.parametrize(
    ("witness", "in_touch_for", "is_given_up"),
    [
        (("job", "default", "node-2"), 61, True),
        (("other", "default", "node-1"), 61, True),
        (("job", "default", "node-1"), 30, False),  # as just after a firewall has been lifted
        (("other", "default", "node-2"), 61, False),
        (("other", "elsewhere", "node-1"), 61, False),
    ],
)
def test_a_supervisor_that_never_calls_a_new_leader_is_given_up_only_with_a_witness(
    witness, in_touch_for, is_given_up
):
    fleet, now = empty_fleet(), time.monotonic()
    crew, absent = crew_with_one_absent(Report(round=1, state="running"))
    assert not fleet.observe(crew)[0].silent
    assert now < absent.alarm(now) < now + 30
    name, namespace, node = witness
    caller = Member(("worker", 1), 1, True, replace(pod(RUNNING), node=node))
    caller.connected_since = now - in_touch_for
    fleet.hear(crew if name == "job" else crew_of(name, namespace), caller)
    assert fleet.observe(crew)[0].silent is is_given_up


def test_an_absent_supervisor_is_given_up_once_a_round_waits_for_it():
    fleet, (crew, _) = empty_fleet(), crew_with_one_absent(Report())
    crew.vouched = time.monotonic()
    assert not fleet.observe(crew)[0].silent
    crew.status = Status(round=1, group=Group({"worker": "0"}, 1, port=1, since=0))
    assert fleet.observe(crew)[0].silent


def test_a_supervisor_that_calls_after_a_long_absence_is_not_taken_for_a_frozen_one():
    fleet, (crew, absent) = empty_fleet(), crew_with_one_absent(Report(round=1, state="running"))
    absent.pod = replace(absent.pod, credential=digest("token"))
    fleet.crews["job"], fleet._pods["job"] = crew, {(absent.slot, 1): absent.pod}
    hello = {"job": "job", "role": "worker", "index": 0, "incarnation": 1, "token": "token"}
    with Endpoint(fleet, {}, 1, lambda: True)._admit(hello, SimpleNamespace(send=lambda _: None)):
        assert absent.connected and not fleet.observe(crew)[0].silent
