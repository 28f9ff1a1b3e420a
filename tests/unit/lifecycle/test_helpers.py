"""Helper roles."""

import pytest
from foreign_jobs import read
from simulation import Rehearsal

from harness import manifest
from paceline.errors import InputError
from paceline.frameworks import FRAMEWORKS
from paceline.frameworks.contract import RuntimeTraits
from paceline.lifecycle.preview import first_round


def helped(job=None, **helper):
    job = job or manifest(replicas=2)
    job["spec"]["roles"]["aide"] = {"helper": True, "command": ["serve"], **helper}
    return job


def test_it_starts_first_outlives_rounds_and_is_stopped_last():
    job = Rehearsal(helped(), running=False)
    job.reconcile()
    assert list(job.supervisors) == [("aide", 0)]
    assert (job.status.phase, "aide-0" in job.status.message) == ("Starting", True)
    job.settle()
    first = job.runs()["aide-0"]
    job.fails()
    job.restart()
    job.wait(40)
    assert (job.status.round, job.runs()["aide-0"]) == (3, first)
    job.ends("worker-0", 0)
    job.ends("worker-1", 0)
    assert (job.status.phase, job.status.replicas) == ("Succeeded", 0)


def test_it_stops_while_the_job_is_suspended_and_starts_first_again():
    job = Rehearsal(helped())
    job.suspend_or_resume(True)
    assert not job.supervisors["aide", 0].seen.dismissed  # the ranks may need it to save
    job.settle()
    assert (job.status.phase, job.supervisors) == ("Suspended", {})
    job.suspend_or_resume(False)
    assert list(job.supervisors) == [("aide", 0)]


@pytest.mark.parametrize(
    ("policy", "again_after"),
    [("Never", []), ("OnFailure", [1, 137]), ("ExitCode", [137]), ("Always", [0, 1, 137])],
)
@pytest.mark.parametrize("code", [0, 1, 137])
def test_its_exit_concerns_only_its_own_policy(policy, again_after, code):
    job = Rehearsal(helped(manifest(replicas=2, policy={"backoffLimit": 0}), restartPolicy=policy))
    job.ends("aide-0", code)
    status, again = job.status, code in again_after
    assert ("aide-0" in job.runs()) == again
    assert (status.phase, status.round, status.counts.failures) == ("Running", 1, 0)
    assert status.roles["aide"].failed == bool(code)
    assert ("helper is not running" in status.message) == bool(code and not again)


def test_one_that_is_evicted_comes_back_under_any_policy():
    job = Rehearsal(helped(restartPolicy="Never"))
    job.supervisors["aide", 0].update(leaving=True)
    job.wait(1)
    job.wait(40)
    assert ("aide-0" in job.runs(), job.status.round) == (True, 1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_no_framework_wires_it_in(framework):
    def wiring(document):
        ((job, _),) = read(document).jobs
        return {
            slot: rest
            for slot, *rest in first_round(job, "10.0.0.1", {}, RuntimeTraits(loopback="lo"))
        }

    def plain():
        job = manifest(framework=framework, replicas=2)
        for role in {"launcher", "master"}.intersection(FRAMEWORKS[framework].roles):
            job["spec"]["roles"][role] = {"command": ["horovodrun", "python", "train.py"]}
        return job

    found = wiring(helped(plain()))
    assert all(name.startswith("PACELINE_") for name in found.pop(("aide", 0))[1])
    assert {each[1].pop("PACELINE_HELPER_AIDE") for each in found.values()} == {"127.0.0.1"}
    assert found == wiring(plain())


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (helped(replicas=2), "aide.replicas: is 2, but a helper is one process"),
        (helped(port=80), "aide.port: a helper picks its own"),
        (manifest(helper=True), "has only helpers"),
    ],
)
def test_what_a_helper_cannot_be(document, words):
    with pytest.raises(InputError, match=words):
        read(document)
