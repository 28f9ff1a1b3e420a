"""A stepped clock, or a controller that was away, is held against no replica and stalls no job."""

import asyncio
import time
from dataclasses import replace

import pytest

from harness import manifest
from paceline.api.manifest import Job
from paceline.api.status import Grant, Status
from paceline.api.submission import Requests
from paceline.controller.stall_detector import StallDetector
from paceline.frameworks import plan_of
from paceline.lifecycle import decide
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.replica_actions import Kill
from paceline.protocol.messages import Exit, Report

NOW, DAY = 1e9, 86400
PLAN = plan_of(Job.model_validate(manifest(replicas=2, policy={"backoffLimit": -1})), Requests())
GRANT = Grant({"worker": 2})


def pair(round_, *states):
    """worker-0's rank has been killed if it has stopped."""
    killed = (Exit(0, 137, NOW, "SIGKILL"),)
    reports = (
        Report(
            ready=True, round=round_, state=state, exits=killed * (state == "stopped" and not at)
        )
        for at, state in enumerate(states)
    )
    return [Replica("worker", at, 0, report) for at, report in enumerate(reports)]


def running():
    status = decide(PLAN, Status(), GRANT, pair(0, "idle", "idle"), NOW).status
    return decide(PLAN, status, GRANT, pair(1, "running", "running"), NOW).status


def test_a_survivor_that_is_still_saving_is_killed_only_if_the_save_hangs():
    dead, survivor = pair(1, "stopped", "running")
    replicas = [dead, Replica("worker", 1, 0, replace(survivor.report, saving=True))]
    status = decide(PLAN, running(), GRANT, replicas, NOW).status
    assert decide(PLAN, status, GRANT, replicas, NOW + 30).actions == []
    assert decide(PLAN, status, GRANT, replicas, NOW + 41).actions == [Kill(("worker", 1))]


@pytest.mark.parametrize("step", [DAY, 20, -20, -DAY])
def test_a_survivor_gets_its_whole_time_to_stop_and_no_more(step):
    replicas = pair(1, "stopped", "running")
    status, then = decide(PLAN, running(), GRANT, replicas, NOW).status, NOW + step
    patient = decide(PLAN, status, GRANT, replicas, then, then)
    assert (patient.actions, patient.wake) == ([], then + 10.25)
    assert decide(PLAN, status, GRANT, replicas, patient.wake, then).actions == [
        Kill(("worker", 1))
    ]


def test_a_back_off_does_not_outlast_a_step_back():
    replicas, status = pair(1, "stopped", "stopped"), running()
    status = replace(status, internal=replace(status.internal, fast_failures=20))
    status = decide(PLAN, status, GRANT, replicas, NOW).status
    assert decide(PLAN, status, GRANT, replicas, NOW).wake == NOW + 30
    assert (status.round, decide(PLAN, status, GRANT, replicas, NOW - DAY).status.round) == (1, 2)


def test_attention_begins_anew_after_a_lapse_either_way():
    async def readings():
        attention = StallDetector()
        began = attention.since(now := time.time())
        later = (now + 1, now + 2, now + DAY, now + DAY + 1, now)
        assert [attention.since(t) for t in later] == [began, began, now + DAY, now + DAY, now]

    asyncio.run(readings())


def test_a_small_step_back_does_not_cut_a_survivors_time_short():
    async def attentive_since(*times):
        attention = StallDetector()
        return [attention.since(each) for each in times][-1]

    since = asyncio.run(attentive_since(*(NOW - ago for ago in range(60, -1, -1)), NOW - 1))
    replicas = pair(1, "stopped", "running")
    status = decide(PLAN, running(), GRANT, replicas, NOW).status
    assert decide(PLAN, status, GRANT, replicas, NOW - 1, since).actions == []
