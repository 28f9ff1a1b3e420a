"""The rules about time, through the real reconciler and store, on a virtual clock."""

from itertools import pairwise

import pytest

from harness import manifest
from paceline.api.commands import Cancel, Resume, Suspend
from paceline.api.status import Counts

DAY = 86400


def start(site, **options):
    site.submit(manifest(replicas=2, **options))
    site.reaches("Running")
    return site.replica(0), site.replica(1)


def test_a_frozen_supervisor_is_replaced_after_30_s_and_spends_no_retry(site):
    healthy, frozen = start(site, policy={"backoffLimit": 0})
    frozen.is_frozen = True
    assert 28 <= site.until(lambda: frozen.gone) <= 30.2
    site.reaches("Running", round=2)
    assert site.status().counts == Counts(disruptions=1)
    assert site.replica(0) is healthy
    assert site.replica(1).incarnation > frozen.incarnation


@pytest.mark.parametrize(("stall", "pause"), [(5, 20), (600, 4)])
def test_stalls_of_the_controller_do_not_hide_a_frozen_supervisor(site, stall, pause):
    healthy, frozen = start(site)
    frozen.is_frozen = True
    has_run = 0
    while not frozen.gone and has_run < 60:
        site.loop.now += stall
        site.wait(pause)
        has_run += pause
    assert 20 <= has_run <= 40
    site.reaches("Running", round=2)
    assert site.replica(0) is healthy


def test_a_rejected_replica_backs_off_also_under_a_new_controller(site):
    def creations(index):
        return [each.created for each in site.hosts.created if each.slot == ("worker", index)]

    site.hosts.rejected_slots.add(("worker", 1))
    site.submit(manifest(replicas=2, policy={"backoffLimit": 0}))
    site.until(lambda: len(creations(1)) == 10)
    site.kill_controller()
    site.start_controller()
    site.call(site.replica(0).end, lost=True)
    assert site.until(lambda: len(creations(0)) == 2) < 1
    site.hosts.rejected_slots.clear()
    site.reaches("Running", round=1)
    pauses = [round(later - earlier, 1) for earlier, later in pairwise(creations(1))]
    assert pauses[0] == 0
    assert pauses[3:] == [1, 2, 4, 8, 16, 30, 30]
    assert site.status().counts == Counts()


def test_a_supervisor_that_thaws_in_time_is_kept(site):
    _, frozen = start(site)
    frozen.is_frozen = True
    site.wait(25)
    frozen.is_frozen = False
    site.wait(120)
    assert (site.status().round, site.status().counts) == (1, Counts())


@pytest.mark.parametrize(
    ("clock", "step"), [("now", DAY), ("wall_offset", DAY), ("wall_offset", -DAY)]
)
def test_neither_a_sleep_of_the_machine_nor_a_stepped_clock_disturbs_a_job(site, clock, step):
    first, _ = start(site)
    site.wait(1)
    setattr(site.loop, clock, getattr(site.loop, clock) + step)
    site.wait(120)
    assert (site.status().round, site.status().counts) == (1, Counts())
    site.call(first.exit, 1)
    assert site.reaches("Running", round=2) < 1


def test_the_first_restart_is_immediate_and_later_ones_back_off_up_to_30_s(site):
    start(site, policy={"backoffLimit": -1})

    def pause_after_a_failure():
        next_round = site.status().round + 1
        site.call(site.replica().exit, 1)
        return round(site.reaches("Running", round=next_round))

    pauses = [pause_after_a_failure() for _ in range(10)]
    assert pauses[0] == 0
    assert pauses == sorted(pauses)
    assert pauses[-2:] == [30, 30]
    site.wait(600)
    assert pause_after_a_failure() == 0


def test_the_deadline_ends_a_job_also_across_a_restart_of_the_controller(site):
    start(site, policy={"activeDeadlineSeconds": 300})
    site.wait(100)
    site.kill_controller()
    site.wait(100)
    site.start_controller()
    assert 99 < site.reaches("Failed") < 101
    assert site.status().reason == "DeadlineExceeded"
    site.until(lambda: not site.names(), limit=1)


def test_time_in_suspension_does_not_count_against_the_deadline(site):
    start(site, policy={"activeDeadlineSeconds": 300})
    site.command(Suspend())
    site.reaches("Suspended")
    site.wait(600)
    site.command(Resume())
    site.reaches("Running", round=2)
    assert site.reaches("Failed") > 290


def test_a_finished_job_is_deleted_after_its_time_to_live(site):
    for replica in start(site, policy={"ttlSecondsAfterFinished": 600}):
        site.call(replica.exit, 0)
    site.reaches("Succeeded")
    assert 599 < site.until(lambda: site.job() is None) < 603


@pytest.mark.parametrize(("force", "seconds"), [(False, 45), (True, 0)])
def test_a_rank_gets_its_grace_period_unless_the_user_forces_the_stop(site, force, seconds):
    slow, _ = start(site, policy={"gracePeriodSeconds": 45})
    slow.ignores_sigterm = True
    site.command(Cancel(force))
    assert round(site.reaches("Failed")) == seconds
    assert site.status().reason == "Cancelled"
