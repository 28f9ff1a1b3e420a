"""The reconciler stores first and acts second, and survives a fault in any part of a back end."""

import sqlite3
from dataclasses import replace

import pytest

from harness import manifest
from paceline.api.commands import Scale, Suspend
from paceline.api.model import GPU
from paceline.api.status import Counts
from paceline.controller.backend import Conflict


def shown(site, name="job"):
    status = site.job(name).view()["status"]
    return status["reason"], status["message"]


def test_nothing_is_done_until_the_decision_is_stored(site, monkeypatch):
    site.submit(manifest(replicas=2))
    site.reaches("Running")
    failed, survivor = site.replica(0), site.replica(1)

    def full_disk(*args, **options):
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(site.database, "save_status", full_disk)
        site.call(failed.exit, 1)
        site.wait(120)
        assert (survivor.order["verb"], survivor.report["state"]) == ("run", "running")
        reason, message = shown(site)
        assert reason == "ControllerError"
        assert "disk is full" in message
    assert site.reaches("Running", round=2) < 2
    assert site.status().counts == Counts(failures=1)
    assert shown(site)[0] != "ControllerError"


def test_a_crash_between_storing_and_acting_creates_each_replica_once(site):
    site.hosts.broken_jobs.add("job")
    site.submit(manifest(replicas=2))
    site.until(lambda: site.status().grant.sizes)
    site.kill_controller()
    assert not site.hosts.created
    site.hosts.broken_jobs.clear()
    site.start_controller()
    site.reaches("Running", round=1)
    assert sorted(each.slot for each in site.hosts.created) == [("worker", 0), ("worker", 1)]


def test_a_job_whose_actions_fail_does_not_delay_other_jobs(site):
    site.hosts.broken_jobs.add("broken")
    site.submit(manifest("broken"), manifest("sound"))
    assert site.reaches("Running", "sound") < 1
    assert "the host does not answer" in shown(site, "broken")[1]
    site.hosts.broken_jobs.clear()
    assert site.reaches("Running", "broken") < 2


def test_a_shortage_postpones_new_replicas_while_the_ranks_go_on(site):
    site.submit(manifest(replicas=1, maxReplicas=2))
    site.reaches("Running")
    site.hosts.why_short = "no process can be started"
    site.command(Scale(2))
    site.wait(120)
    assert (site.names(), site.status().round) == (["worker-0"], 1)
    assert "no process can be started" in shown(site)[1]
    site.hosts.why_short = ""
    assert site.reaches("Running", round=2) < 2
    assert site.status().counts == Counts(resizes=1)


def test_a_new_controller_adopts_running_ranks_and_judges_what_it_has_missed(site):
    site.submit(manifest("steady", replicas=2), manifest("failing", replicas=2))
    site.reaches("Running", "steady")
    site.reaches("Running", "failing")
    site.kill_controller()
    site.call(site.replica(1, "failing").exit, 7)
    site.wait(600)
    site.start_controller()
    assert site.reaches("Running", "failing", round=2) < 1
    assert site.status("failing").counts == Counts(failures=1)
    assert site.status("failing").incident.rank == 1
    site.wait(120)
    assert (site.status("steady").round, site.status("steady").counts) == (1, Counts())
    assert len(site.hosts.created) == 4


def test_a_supervisor_that_never_returns_gets_its_full_time_from_the_new_controller(site):
    site.submit(manifest(replicas=2))
    site.reaches("Running")
    site.kill_controller()
    absent = site.replica(1)
    absent.is_frozen = True
    site.wait(600)
    site.start_controller()
    assert 29.9 < site.until(lambda: absent.gone) < 31
    site.reaches("Running", round=2)
    assert site.status().counts == Counts(disruptions=1)


def test_a_job_that_trains_is_reconciled_before_a_burst_of_new_jobs(site, monkeypatch):
    site.submit(manifest())
    site.reaches("Running")
    order, read = [], site.store.read
    monkeypatch.setattr(site.store, "read", lambda uid: order.append(uid) or read(uid))
    site.submit(*(manifest(f"new-{n}", policy={"suspend": True}) for n in range(100)))
    site.call(site.replica().exit, 1)
    site.reaches("Running", round=2)
    assert order.index("job") < 20
    assert len(set(order)) == 101


def test_a_command_does_not_wait_for_a_burst_of_other_jobs(site):
    site.submit(*(manifest(f"new-{n}", policy={"suspend": True}) for n in range(100)))
    site.loop.run_until_complete(site.reconciler.catch_up(["new-99"]))
    assert site.status("new-99").phase == "Suspended"
    assert site.status("new-50").reason == "Created"


def test_requests_are_not_written_over_a_command_that_came_meanwhile(site):
    site.submit(manifest(maxReplicas=3))
    read = site.loop.run_until_complete(site.store.read("job"))
    site.command(Scale(3))
    stale = replace(read.plan.requests, sizes={"worker": 2})
    with pytest.raises(Conflict):
        site.loop.run_until_complete(site.store.write_requests(read, stale))
    assert site.job().requests.sizes == {"worker": 3}


def test_named_devices_are_assigned_on_each_node(site):
    site.submit(manifest(replicas=4, resources={GPU: 1}))
    site.reaches("Running")
    placed = sorted((each.node, *each.devices) for each in site.hosts.created)
    assert placed == [("a", "a-0"), ("a", "a-1"), ("b", "b-0"), ("b", "b-1")]


@pytest.mark.parametrize("crashes", [False, True])
def test_capacity_is_granted_again_only_when_its_replicas_are_gone(site, crashes):
    whole = {"replicas": 2, "resources": {GPU: 2}}
    site.submit(manifest("first", policy={"gracePeriodSeconds": 60}, **whole))
    site.reaches("Running", "first")
    site.submit(manifest("second", **whole))
    site.replica(0, "first").ignores_sigterm = site.replica(1, "first").ignores_sigterm = True
    site.command(Suspend(), "first")
    site.wait(30)
    if crashes:
        site.kill_controller()
        site.start_controller()
    assert 29 < site.until(lambda: site.names("second")) < 31
    assert not site.names("first")
    site.reaches("Running", "second")


def test_a_shell_that_has_gone_on_and_ended_does_not_make_a_slower_shell_run_again(site):
    site.submit(manifest(replicas=2))
    site.reaches("Running")
    quick, slow = site.replica(0), site.replica(1)
    kept = {"kept_for": 2, "kept_launch": slow.order["launch"] + 1}
    site.call(quick.tell, state="finished", shell=kept)
    site.call(slow.tell, state="between", shell=kept)
    site.reaches("Running", round=2)
    assert slow.order["shells"]["goes_on"]
    site.call(quick.tell, state="finished", shell=kept | {"kept_for": 3, "went_on_in": 2})
    site.wait(1)
    assert slow.order["shells"]["goes_on"]
