"""Orders of events, among roles that restart alone, that chance would seldom hit on."""

from dataclasses import replace

import pytest
from simulation import Simulation

from paceline.api.monitor import Monitor
from paceline.api.plan import RolePlan, RolePolicy
from paceline.api.status import Phase
from paceline.lifecycle.inputs import Gone
from paceline.protocol.messages import Exit

SERVER = RolePlan(1, 1, policy=RolePolicy(must_succeed="none", is_server=True))
TRAINER = RolePolicy(restarts_alone=True, dynamic=True, optional=True)


class Job(Simulation):
    def __init__(self, role_policy, size, policy="Never", **others):
        super().__init__()
        workers = RolePlan(size, 1, restart_policy=policy, policy=role_policy)
        self.begin({**others, "ps": SERVER, "worker": workers}, -1, running=True)

    def worker_exits(self, index, code):
        self.exits(self.supervisors["worker", index], code)
        self.rest()

    def rest(self):
        for _ in range(2):
            self.now += 61
            self.settle()

    def workers(self):
        return [
            slot[1] for slot, s in self.supervisors.items() if s.running and slot[0] == "worker"
        ]


def test_a_worker_that_was_given_up_returns_if_a_resize_leaves_nobody_else():
    job = Job(TRAINER, 2)
    job.worker_exits(0, 1)
    assert (job.status.reason, job.workers()) == ("Degraded", [1])
    job.scale(1)
    job.rest()
    assert (job.status.reason, job.status.round, job.workers()) == ("Running", 1, [0])


def test_the_index_of_a_worker_that_was_given_up_and_removed_can_be_used_again():
    job = Job(TRAINER, 2)
    job.worker_exits(1, 1)
    for size in (1, 2):
        job.scale(size)
        job.rest()
    assert (job.status.reason, job.workers()) == ("Running", [0, 1])


def test_nobody_waits_for_a_worker_that_fails_after_a_shrink_that_came_too_late():
    job = Job(RolePolicy(restarts_alone=True), 3, "OnFailure")
    job.worker_exits(0, 0)
    job.scale(2)
    job.worker_exits(2, 1)
    job.worker_exits(1, 0)
    assert job.status.phase is Phase.SUCCEEDED


@pytest.mark.parametrize(("failing", "phase"), [(0, Phase.FAILED), (1, Phase.RUNNING)])
def test_the_worker_whose_exit_decides_cannot_be_done_without(failing, phase):
    job = Job(replace(TRAINER, must_succeed="first"), 2)
    job.worker_exits(failing, 1)
    assert job.status.phase is phase


def without_its_only_worker():
    """Its replacement has been created, and has not begun."""
    job = Job(replace(SERVER.policy, restarts_alone=True), 1, chief=RolePlan(1, 1))
    lost = job.supervisors["worker", 0]
    lost.gone = Gone(Exit(None, 137, job.now), lost=True)
    job.deliver(lost)
    for _ in range(3):
        job.reconcile()
    assert job.supervisors["worker", 0] is not lost
    return job


def test_waiting_for_a_replacement_is_no_hang():
    job = without_its_only_worker()
    job.plan = replace(job.plan, monitor=Monitor(hangTimeoutSeconds=5))
    for supervisor in job.supervisors.values():
        supervisor.update(silent=supervisor.running)
        job.deliver(supervisor)
    job.reconcile()
    assert (job.status.reason, job.status.group.ending) == ("WaitingForReplicas", None)


def test_a_replacement_that_cannot_start_fails_a_job_that_waits_for_it():
    job = without_its_only_worker()
    broken = job.supervisors["worker", 0]
    broken.update(broken=Exit(None, 1, job.now, what="init container check"))
    broken.gone = Gone(Exit(None, 1, job.now))
    job.rest()
    assert (job.status.phase, job.status.counts.failures) == (Phase.FAILED, 1)
    assert "init container check" in job.status.message
