"""What each command does to a job, whatever its back end."""

from dataclasses import replace

import pytest

from paceline.api.commands import (
    Cancel,
    Delete,
    DumpStacks,
    InjectFault,
    Restart,
    Resume,
    Scale,
    Suspend,
    apply_command,
)
from paceline.api.manifest import Job
from paceline.api.status import Group, Phase, Status
from paceline.api.submission import Requests
from paceline.errors import InputError, PacelineError

JOB = Job.model_validate(
    {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": {"name": "job"},
        "spec": {"roles": {"worker": {"maxReplicas": 3}, "ps": {"maxReplicas": 2}}},
    }
)
SUSPENDED = JOB.with_run_policy(suspend=True)
RUNNING = Status(Phase.RUNNING, round=2, group=Group({"worker": "1-2"}, 1, 29500, 0))
FAILED = Status(Phase.FAILED)


@pytest.mark.parametrize(
    ("job", "before", "command", "new_job", "changes"),
    [
        (JOB, {}, Scale(3), JOB, {"sizes": {"worker": 3}}),
        (JOB, {"sizes": {"worker": 3}}, Scale(2, "ps"), JOB, {"sizes": {"worker": 3, "ps": 2}}),
        (JOB, {}, Suspend(), SUSPENDED, {}),
        (SUSPENDED, {"rebooted": True}, Suspend(), SUSPENDED, {}),
        (SUSPENDED, {"rebooted": True}, Resume(), JOB, {"rebooted": False}),
        (JOB, {"restart": "a"}, Restart("b"), JOB, {"restart": "b"}),
        (JOB, {}, Cancel(), JOB, {"cancel": True}),
        (JOB, {"cancel": True}, Cancel(force=True), JOB, {"force": True}),
        (JOB, {"force": True}, Cancel(), JOB, {"cancel": True}),
        (None, {}, Cancel(), None, {"cancel": True}),
        (JOB, {}, Delete(), JOB, {"delete": True}),
        (JOB, {"force": True}, Delete(), JOB, {"delete": True}),
        (None, {}, Delete(force=True), None, {"delete": True, "force": True}),
        (JOB, {}, DumpStacks("a"), JOB, {"stacks": "a"}),
        (JOB, {}, InjectFault("worker", "KILL", "a"), JOB, {"fault": "worker-1.2.0/KILL/a"}),
    ],
)
def test_a_command_has_its_effect_once(job, before, command, new_job, changes):
    requests = Requests(**before)
    after = apply_command(job, requests, RUNNING, command)
    assert after == (new_job, replace(requests, **changes))
    assert apply_command(*after, RUNNING, command) == after


@pytest.mark.parametrize(
    ("job", "status", "command", "said"),
    [
        (JOB, FAILED, Scale(2), "cannot scale job: it has Failed"),
        (JOB, FAILED, Suspend(), "cannot suspend job: it has Failed"),
        (SUSPENDED, FAILED, Resume(), "cannot resume job: it has Failed"),
        (JOB, FAILED, Restart(), "cannot restart job: it has Failed"),
        (None, RUNNING, Suspend(), "it is invalid"),
        (JOB, RUNNING, Scale(4), "can have 1 to 3 replicas"),
        (JOB, RUNNING, Scale(1, "chief"), "has no role chief"),
        (JOB.with_spec(autoscale=True), RUNNING, Scale(2), "the scheduler picks its size"),
        (SUSPENDED, RUNNING, Restart(), "use `paceline resume job`"),
    ],
)
def test_a_wrong_command_is_refused(job, status, command, said):
    with pytest.raises(InputError, match=said):
        apply_command(job, Requests(), status, command)


def test_a_fault_needs_a_running_replica():
    with pytest.raises(PacelineError, match="no replica of the role ps is running"):
        apply_command(JOB, Requests(), RUNNING, InjectFault("ps", "KILL"))


def test_two_restarts_are_two_requests():
    assert Restart().token != Restart().token
