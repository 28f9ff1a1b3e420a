"""Hangs and root causes, in orders of events that real ranks would leave to luck."""

from dataclasses import replace

import pytest
from simulation import Simulation

from paceline.api.monitor import Monitor, Rule
from paceline.api.plan import RolePlan
from paceline.api.status import Phase
from paceline.lifecycle.failures.hangs import stacks_wanted
from paceline.lifecycle.inputs import DecisionInput
from paceline.protocol.messages import Exit, Frame, Stack

WAITS, SLEEPS = (Frame("t.py", 1, "f", "comm.Barrier()"),), (Frame("t.py", 2, "f", "sleep(9)"),)


def traceback(error):
    return f'Traceback (most recent call last):\n  File "t.py", line 1, in f\n    g()\n{error}\n'


class Job(Simulation):
    def __init__(self, policy="OnFailure", **monitor):
        super().__init__()
        self.begin({"worker": RolePlan(3, 3, restart_policy=policy)}, -1, running=True)
        self.plan = replace(self.plan, monitor=Monitor.model_validate(monitor))

    def says(self, *indexes, **changes):
        for index in indexes or range(3):
            self.supervisors["worker", index].update(**changes)
            self.deliver(self.supervisors["worker", index])
        return self.reconcile()

    def ends(self, index, code, error="", ago=0.0, **fields):
        erred, tail = (self.now - ago, traceback(error)) if error else (0, "")
        exit_ = Exit(index, code, self.now, tail=tail, erred=erred, **fields)
        well = not code and not exit_.asked
        self.says(index, state="finished" if well else "stopped", exits=(exit_,))

    def asked_for(self):
        return stacks_wanted(
            DecisionInput(self.plan, {r.slot: r for r in self.observations()}, 0), self.status
        )

    def answers(self, *places):
        wanted = self.asked_for()
        assert wanted
        for index, frames in enumerate(places):
            if frames:
                self.says(index, stacks=(Stack(index, 1, "waiting", frames),), stacks_for=wanted)

    def wait(self, seconds):
        self.now += seconds
        self.reconcile()

    @property
    def stopping(self):
        ending = self.status.group.ending
        return bool(ending and ending.grace is not None)


def test_no_rank_is_stopped_until_every_stack_is_in():
    job = Job(hangTimeoutSeconds=5)
    job.says(silent=True)
    job.answers(WAITS, SLEEPS)
    assert not job.stopping
    job.answers(None, None, WAITS)
    assert job.stopping
    job.settle()
    assert (job.status.incident.cause, job.status.incident.rank) == ("Hang", 1)


def test_a_supervisor_that_knows_nothing_of_stacks_does_not_keep_a_hang_alive():
    job = Job(hangTimeoutSeconds=5)
    job.wait(job.says(silent=True).wake - job.now)
    job.settle()
    incident = job.status.incident
    assert (incident.reason, incident.rank) == ("Hang", None)
    assert "no stacks could be taken" in incident.message


def test_a_job_that_speaks_while_its_stacks_are_taken_goes_on():
    job = Job(hangTimeoutSeconds=5)
    job.says(silent=True)
    job.says(0, silent=False)
    job.answers(WAITS, SLEEPS, WAITS)
    assert (job.status.reason, job.status.group.ending, job.asked_for()) == ("Running", None, "")


def test_the_timeout_counts_from_the_end_of_the_only_rank_that_printed():
    job = Job(hangTimeoutSeconds=5)
    job.says(1, 2, silent=True)
    job.ends(0, 0)
    job.wait(4)
    assert not job.asked_for()
    job.wait(2)
    job.answers(None, WAITS, WAITS)
    job.settle()
    assert (job.status.incident.cause, job.status.incident.rank) == ("EarlyExit", 0)


def test_without_a_timeout_stillness_is_reported_once_all_are_still_and_never_ends_the_round():
    job = Job()
    job.says(1, 2, motion="still")
    assert not job.asked_for()
    job.says(0, motion="still")
    job.answers(WAITS, WAITS, SLEEPS)
    job.wait(10**6)
    assert (job.status.phase, job.status.reason) == (Phase.RUNNING, "SuspectedHang")
    assert "rank 2 (worker-2) sleeps" in job.status.message
    assert (job.status.group.ending, job.asked_for()) == (None, "")
    job.says(0, motion="moving")
    assert (job.status.reason, job.status.counts.failures) == ("Running", 0)


def test_a_collective_timeout_is_blamed_on_the_absent_rank_even_if_a_reset_is_seen_first():
    job = Job()
    job.ends(0, 1, "RuntimeError: Connection closed by peer")
    job.now += 0.1
    job.ends(1, 1, "RuntimeError: Timed out waiting 600ms for recv operation to complete")
    job.wait(3)
    job.answers(None, None, SLEEPS)
    job.ends(2, 143, asked=True)
    assert (job.status.incident.cause, job.status.incident.rank) == ("Hang", 2)


def test_no_stacks_are_taken_on_the_way_to_an_ordinary_restart():
    job = Job()
    job.ends(0, 1, "RuntimeError: Connection closed by peer")
    assert not job.asked_for()
    job.ends(1, 137, signal="SIGKILL")
    assert job.stopping
    assert not job.asked_for()


@pytest.mark.parametrize(
    ("first", "ago", "asked", "culprit"),
    [
        ({"code": 1, "error": "RingError: a peer is odd"}, 2, False, 1),
        ({"code": 1, "error": "RingError: a peer is odd"}, 2, True, 1),
        ({"code": 1, "error": "RuntimeError: Connection reset by peer"}, 30, True, 1),
        # Rank 1 had handled its error, or there is no telling that it had not.
        ({"code": 1, "error": "ValueError: mine"}, 30, True, 0),
        ({"code": 137, "signal": "SIGKILL"}, 2, True, 0),
    ],
)
def test_the_earliest_error_is_to_blame_and_not_the_first_exit(first, ago, asked, culprit):
    job = Job()
    job.ends(0, **first)
    job.wait(0.1)
    job.ends(1, 143 if asked else 1, "KeyError: 'label'", ago, asked=asked)
    job.wait(3)
    job.ends(2, 143, asked=True)
    incident = job.status.incident
    assert (incident.rank, "KeyError" in incident.message) == (culprit, culprit == 1)
    assert incident.exit_code == (1 if culprit else first["code"])


@pytest.mark.parametrize(
    ("policy", "retry", "fails"),
    [
        ("OnFailure", None, False),
        ("OnFailure", False, True),
        ("ExitCode", None, True),
        ("ExitCode", True, False),
        ("Never", True, True),
    ],
)
def test_a_rule_says_whether_to_retry(policy, retry, fails):
    job = Job(policy, rules=[Rule(pattern="SlowDown", retry=retry)])
    job.ends(0, 1, "OSError: SlowDown")
    job.settle()
    assert (job.status.phase is Phase.FAILED, job.status.counts.failures) == (fails, 1)


def test_an_incident_keeps_its_words_when_its_evidence_has_gone_by_the_end():
    job = Job()
    job.supervisors["worker", 0].seen = replace(job.supervisors["worker", 0].seen, silent=True)
    job.reconcile(crash=True)
    job.supervisors["worker", 0].seen = replace(job.supervisors["worker", 0].seen, silent=False)
    job.says(state="stopped")
    assert job.status.incident.message == "worker-0 stopped answering"
    assert (job.status.counts.failures, job.status.counts.disruptions) == (0, 1)
