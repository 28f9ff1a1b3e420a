"""Restart policies, the retry budget and blame, through the real reconciler on a virtual clock."""

import pytest

from harness import manifest
from paceline.api.commands import Resume, Suspend
from paceline.api.model import GPU
from paceline.api.status import Counts


def start(site, **options):
    site.submit(manifest(**options))
    site.reaches("Running")


@pytest.mark.parametrize(
    ("policy", "code", "tries", "reason"),
    [
        ("OnFailure", 1, 3, "BackoffLimitExceeded"),
        ("Always", 1, 3, "BackoffLimitExceeded"),
        ("Never", 137, 1, "PermanentError"),
        ("ExitCode", 1, 1, "PermanentError"),
        ("ExitCode", 127, 1, "PermanentError"),
        ("ExitCode", 128, 3, "BackoffLimitExceeded"),
    ],
)
def test_restart_policies(site, policy, code, tries, reason):
    start(site, restartPolicy=policy, policy={"backoffLimit": 2})
    for round_ in range(1, tries + 1):
        site.reaches("Running", round=round_)
        site.call(site.replica().exit, code)
    site.reaches("Failed", round=tries)
    status = site.status()
    assert (status.reason, status.exit_code, status.counts) == (
        reason,
        code,
        Counts(failures=tries),
    )


def test_always_restarts_after_success_and_spends_nothing(site):
    start(site, restartPolicy="Always", policy={"backoffLimit": 0})
    for round_ in (2, 3):
        site.call(site.replica().exit, 0)
        site.reaches("Running", round=round_)
    assert site.status().counts.failures == 0


def test_a_job_that_backs_off_says_so(site):
    start(site, policy={"backoffLimit": -1})
    for round_ in range(1, 7):
        site.reaches("Running", round=round_)
        site.call(site.replica().exit, 3)
    site.wait(1)
    status = site.status()
    assert (status.phase, status.reason, status.counts.failures) == ("Restarting", "BackOff", 6)
    assert "exited with code 3" in status.message


def test_the_culprit_is_not_the_victim_that_exits_first(site):
    start(site, replicas=2, restartPolicy="ExitCode")
    victim, culprit = site.replica(0), site.replica(1)
    culprit.ignores_sigterm = True
    site.call(victim.exit, 1, tail="RuntimeError: Connection closed by peer [127.0.0.1]:4242\n")
    site.reaches("Restarting")
    site.call(culprit.exit, 200)
    site.reaches("Running", round=2)
    assert (site.status().incident.rank, site.status().counts) == (1, Counts(failures=1))


def test_losing_thirty_replicas_of_thirty_two_is_one_incident(site):
    start(site, replicas=32)
    doomed = [site.replica(index) for index in range(30)]
    for replica in doomed:
        replica.is_frozen = True
    for replica in doomed:  # The controller hears of them one after the other.
        site.call(replica.end)
        site.wait(0.01)
    site.reaches("Running", round=2)
    site.wait(120)
    assert (site.status().round, site.status().counts) == (2, Counts(failures=1))


def test_a_job_with_one_retry_outlasts_five_preemptions(site):
    whole = {"replicas": 2, "resources": {GPU: 2}}
    start(site, policy={"backoffLimit": 1}, **whole)
    site.submit(manifest("urgent", spec={"priority": 1}, **whole))
    for round_ in range(1, 6):
        site.reaches("Running", "urgent", round=round_)
        site.reaches("Queued", round=round_)
        assert "urgent" in site.status().incident.message
        site.command(Suspend(), "urgent")
        site.reaches("Running", round=round_ + 1)
        if round_ < 5:
            site.command(Resume(), "urgent")
    status = site.status()
    assert (status.incident.reason, status.counts) == ("Preempted", Counts(disruptions=5))
