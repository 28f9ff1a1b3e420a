"""When a TensorFlow job is done, with actors in the place of TensorFlow."""

import pytest

from harness import ACTOR, manifest, until


def start(user, workers, spec=None, **role):
    job = manifest(framework="tensorflow", replicas=workers, spec=spec, **role)
    job["spec"]["roles"]["ps"] = {"command": ACTOR}
    job["spec"]["runPolicy"]["gracePeriodSeconds"] = 1
    user.apply(job)
    actors = user.ranks(1, workers + 1)
    return sorted(actors, key=lambda actor: (actor["env"]["PACELINE_ROLE"], actor["rank"]))


@pytest.mark.once("local")
def test_without_a_chief_the_first_worker_decides(user):
    ps, first, second, third = start(user, 3)
    user.tell(second, "sys.exit()")
    until(lambda: user.status()["roles"]["worker"]["succeeded"] == 1, user.status, pause=user.pause)
    assert user.status()["phase"] == "Running"
    user.tell(first, "sys.exit()")
    assert user.reaches("Succeeded")["counts"]["failures"] == 0
    assert not user.host.alive(ps["pid"]) and not user.host.alive(third["pid"])


def test_all_workers_are_awaited_except_a_dynamic_one_that_has_failed_for_good(user):
    spec = {"successPolicy": "AllWorkers", "tensorflow": {"dynamicWorkers": True}}
    ps, first, second, third = start(user, 3, spec, minReplicas=1, restartPolicy="Never")
    user.tell(third, "sys.exit(3)")
    until(lambda: user.status()["counts"]["failures"], user.status, pause=user.pause)
    user.tell(first, "sys.exit()")
    until(lambda: user.status()["roles"]["worker"]["succeeded"] == 1, user.status, pause=user.pause)
    assert user.status()["phase"] == "Running"
    user.tell(second, "note('done'); sys.exit()")
    assert user.reaches("Succeeded")["round"] == 1
    assert user.events("done") and not user.host.alive(ps["pid"])
