"""The rules around the scheduler: who admits a job, what Kueue answers, and who may start."""

from dataclasses import replace

import pytest

from paceline.api.plan import RolePlan
from paceline.api.status import Grant
from paceline.scheduling.admission.external import (
    AdmitterFacts,
    KueueAnswer,
    choose_admitter,
    grant_from_kueue,
)
from paceline.scheduling.admission.reasons import Obstacle, explain
from paceline.scheduling.admission.start_throttle import StartLimits, hold_back

RUNNING = Grant({"worker": 2})
UNDER_KUEUE = Grant({"worker": 2}, queue="kueue/team")
KUEUE_QUEUE = {"names_queue": True, "kueue_is_installed": True}


@pytest.mark.parametrize(
    ("facts", "admitter"),
    [
        ({}, "builtin"),
        ({"kueue_is_installed": True}, "builtin"),
        ({"names_queue": True}, "builtin"),
        (KUEUE_QUEUE, "kueue"),
        (KUEUE_QUEUE | {"has_own_queue": True}, "builtin"),
        (KUEUE_QUEUE | {"grant": RUNNING}, "builtin"),
        (KUEUE_QUEUE | {"is_active": False}, "builtin"),
        (KUEUE_QUEUE | {"may_have_new_names": True}, "unknown"),
        ({"may_have_new_names": True, "grant": RUNNING}, "builtin"),
        ({"has_workload": True, "has_own_queue": True, "may_have_new_names": True}, "kueue"),
        (KUEUE_QUEUE | {"grant": UNDER_KUEUE, "has_own_queue": True}, "kueue"),
        ({"names_queue": True, "grant": UNDER_KUEUE}, "builtin"),
        ({"gang_scheduler": "coscheduling"}, "pod-group"),
        ({"gang_scheduler": "coscheduling", "names_queue": True}, "builtin"),
        (KUEUE_QUEUE | {"gang_scheduler": "coscheduling"}, "kueue"),
        (KUEUE_QUEUE | {"gang_scheduler": "volcano"}, "pod-group"),
        (KUEUE_QUEUE | {"gang_scheduler": "volcano", "has_kueue_label": True}, "kueue"),
        ({"gang_scheduler": "volcano", "has_own_queue": True}, "builtin"),
    ],
)
def test_who_admits_a_job(facts, admitter):
    assert choose_admitter(AdmitterFacts(**facts)) == admitter


def admitted(count, **more):
    return KueueAnswer(queue="team", counts={"worker": count}, **more)


@pytest.mark.parametrize(
    ("stored", "answer", "size", "reason", "words"),
    [
        (Grant(), admitted(4), 4, "", ""),
        (Grant(), admitted(9), 4, "", ""),
        (Grant(), admitted(3), 3, "WaitingForQuota", "admitted 3 of its 4 replicas"),
        (UNDER_KUEUE, admitted(1), 0, "WaitingForQuota", "needs more than Kueue has admitted"),
        (Grant(), admitted(4, flavors_obstacle="no flavors"), 0, "WaitingForQuota", "no flavors"),
        (UNDER_KUEUE, admitted(4, flavors_obstacle="no flavors"), 4, "", ""),
        (Grant(), KueueAnswer("pending"), 0, "WaitingForQuota", "pending"),
        (
            UNDER_KUEUE,
            admitted(4, obstacle="evicted", is_preempted=True),
            0,
            "Preempted",
            "evicted",
        ),
        (UNDER_KUEUE, KueueAnswer("forbidden", is_known=False), 2, "", ""),
        (Grant(), KueueAnswer("forbidden", is_known=False), 0, "WaitingForQuota", "forbidden"),
    ],
)
def test_the_grant_under_kueue(stored, answer, size, reason, words):
    grant = grant_from_kueue({"worker": RolePlan(4, 2)}, stored, answer)
    assert (len(grant.slots()), grant.reason) == (size, reason)
    assert grant.queue == ("kueue/team" if size else "")
    assert words in grant.shortfall


PREEMPTED = Grant(reason="Preempted", shortfall="is preempted by urgent")
WAITING = Grant(reason="WaitingForCapacity", shortfall="needs 2 GPUs")
TIMED_OUT = Grant(reason="PlacementTimeout", shortfall="released", timeouts=3)
QUOTA = Obstacle("exceeded quota", is_refusal=True)


@pytest.mark.parametrize(
    ("grant", "previous", "stored", "obstacle", "changes"),
    [
        (
            WAITING,
            PREEMPTED,
            RUNNING,
            None,
            {"reason": "Preempted", "shortfall": PREEMPTED.shortfall},
        ),
        (WAITING, PREEMPTED, PREEMPTED, None, {}),
        (RUNNING, PREEMPTED, RUNNING, None, {}),
        (WAITING, WAITING, WAITING, QUOTA, {}),
        (TIMED_OUT, RUNNING, RUNNING, None, {}),
        (TIMED_OUT, RUNNING, RUNNING, Obstacle("no volume"), {"shortfall": "released: no volume"}),
        (
            TIMED_OUT,
            RUNNING,
            RUNNING,
            QUOTA,
            {"shortfall": "released its capacity, and will retry: exceeded quota", "timeouts": 0},
        ),
    ],
)
def test_what_is_added_to_the_schedulers_grant(grant, previous, stored, obstacle, changes):
    assert explain(grant, previous, stored, obstacle) == replace(grant, **changes)


@pytest.mark.parametrize(
    ("sizes", "limits", "starting", "running", "held"),
    [
        ([1, 1], {}, 0, 0, {}),
        ([1, 1, 1], {}, 0, 0, {2: "only a few jobs"}),
        ([1, 1], {}, 1, 1, {1: "only a few jobs"}),
        ([1], {"free_memory": 0.05}, 0, 1, {}),
        ([1], {"free_memory": 0.05}, 0, 2, {0: "waits for memory"}),
        ([1], {"error": "it is gone"}, 0, 0, {0: "because it is gone"}),
        ([6, 5, 1], {}, 0, 0, {1: "too few files", 2: "too few files"}),
        ([21, 1, 1], {}, 0, 0, {0: "too few files"}),
    ],
)
def test_which_admitted_jobs_are_held_back(sizes, limits, starting, running, held):
    limits = StartLimits(
        2, max_replicas=20, free_replicas=10, why_no_more="too few files", **limits
    )
    grants = hold_back(dict(enumerate(sizes)), limits, starting=starting, running=running)
    assert grants.keys() == held.keys()
    assert all(words in grants[n].shortfall and not grants[n].sizes for n, words in held.items())
