"""The controller's side of recovery in place, through the real reconciler on a virtual clock."""

import itertools
import random

import pytest
from fake_backend import FakeReplica, Site, node
from fake_ranks import SETUP_SECONDS, InPlaceReplica

from harness import manifest
from paceline.api.commands import Scale
from paceline.api.status import Counts
from paceline.backends.kubernetes.events import events_between

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path))
    site = Site(tmp_path, [node(name, 2) for name in "abcd"])
    yield site
    site.close()


def start(site, replicas=3, processes=1, monitor=None, **options):
    site.hosts.replica_class = type("Replica", (InPlaceReplica,), {"processes": processes})
    options |= {"replicas": replicas, "processes": processes, "spec": {"monitor": monitor or {}}}
    site.submit(manifest(resources={"cpu": 1}, **options))
    site.reaches("Running")
    site.wait(SETUP_SECONDS + 1)
    return [site.replica(index) for index in range(replicas)]


def members(replica):
    return [rank for rank, _, _ in replica.memberships[-1]["members"]]


def heals(site, round_=1):
    site.wait(0.1)
    site.until(lambda: site.status().reason == "Running")
    assert site.status().round == round_
    return site.status()


def test_an_undisturbed_job_gets_no_membership_and_stores_nothing_for_its_ranks(site):
    replicas = start(site, processes=2)
    assert not any(each.memberships for each in replicas)
    assert site.status().group.attempts == {}


@pytest.mark.parametrize(("least", "enough"), [(2, True), (3, False)])
def test_a_lost_replica_is_replaced_with_its_ranks(site, least, enough):
    first, *others = start(site, processes=2, minReplicas=least)
    site.call(first.end, lost=True)
    site.wait(0.1)
    assert [members(each) for each in others] == [[2, 3, 4, 5]] * 2
    assert (others[0].memberships[-1]["enough"], site.status().phase) == (enough, "Running")
    status = heals(site)
    assert [each["version"] for each in others[0].memberships] == [1, 2]
    assert members(site.replica(0)) == [0, 1, 2, 3, 4, 5]
    assert (status.counts, status.incident.in_place) == (Counts(disruptions=1), True)


def test_ranks_that_fail_before_the_next_commit_are_one_incident(site):
    replicas = start(site, 4, minReplicas=1)
    for each in replicas:
        each.commits = False
    for rank in (1, 2):
        site.call(replicas[rank].kill, rank)
        site.wait(0.1)
    assert members(replicas[0]) == [0, 3] and heals(site).counts == Counts(failures=1)
    site.call(replicas[2].kill, 2)  # a rank that has joined since is a new failure
    assert heals(site).counts == Counts(failures=2)


def test_a_bug_in_every_rank_uses_one_retry_and_restarts(site):
    replicas = start(site)
    for rank, each in enumerate(replicas):
        site.call(each.kill, rank, 1, tail=TRACEBACK + "ValueError: no good")
        site.wait(0.01)
    status = heals(site, 2)
    assert (status.counts, status.incident.rank) == (Counts(failures=1), 0)
    assert status.incident.fallback == "no rank that holds the training state is left"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"restartPolicy": "Never"}, "PermanentError"),
        ({"policy": {"backoffLimit": 0}}, "BackoffLimitExceeded"),
        ({"monitor": {"rules": [{"pattern": "no good", "retry": False}]}}, "PermanentError"),
    ],
)
def test_a_failure_that_is_not_retried_leaves_the_others_time_to_save(site, options, reason):
    first, second = start(site, 2, **options)
    site.call(second.kill, 1, 1, tail=TRACEBACK + "ValueError: no good")
    site.until(lambda: site.status().final)
    assert (site.status().reason, site.status().counts) == (reason, Counts(failures=1))
    assert not first.memberships and not second.joiners


def test_a_restart_of_the_group_is_counted_only_for_a_fallback(site):
    first, second = start(site, 2, monitor={"jobRestart": False})
    site.call(second.kill, 1)
    heals(site)
    site.call(second.kill, 1)
    site.wait(0.1)
    site.call(first.say, 0, fallback="a reason")
    site.reaches("Failed")
    assert "jobRestart is false" in site.status().message


@pytest.mark.parametrize("first", ["fallback", "kill"])
def test_a_fallback_and_its_cause_are_one_failure_in_either_order(site, first):
    survivor, victim = start(site, 2)
    acts = [lambda: survivor.say(0, fallback="the optimizer failed"), lambda: victim.kill(1)]
    for act in acts if first == "fallback" else acts[::-1]:
        site.call(act)
        site.wait(0.001)
    before = site.status()
    assert (survivor.order["verb"], survivor.order["grace"]) == ("stop", 30)
    status = heals(site, 2)
    assert (status.counts, status.incident.rank) == (Counts(failures=1), 1)
    event = True, "Fallback", "round 1 could not continue in place: the optimizer failed"
    assert event in events_between(before, status) and not status.incident.in_place


@pytest.mark.parametrize("field", ["obstacle", "fixed"])
def test_what_the_ranks_cannot_do_restarts_the_round_with_their_reason(site, field):
    first, second = start(site, 2, maxReplicas=3)
    site.call(first.say, 0, **{field: "a reason"})
    site.call(second.kill, 1)
    status = heals(site, 2 if field == "obstacle" else 1)
    if field == "fixed":
        site.command(Scale(3))
        status = heals(site, 2)
    assert status.incident.fallback == "a reason" and status.counts.failures == 1


@pytest.mark.parametrize("monitor", [{"inPlace": False}, {"restartScope": "Group"}, {}])
def test_a_job_restarts_if_it_is_turned_off_or_has_a_supervisor_of_the_release(site, monitor):
    classes = itertools.cycle([InPlaceReplica, InPlaceReplica if monitor else FakeReplica])
    site.hosts.replica_class = lambda *arguments: next(classes)(*arguments)
    site.submit(manifest(replicas=2, spec={"monitor": monitor}))
    site.reaches("Running")
    assert "in_place" not in site.replica(0).order
    site.call(site.replica(1).end, lost=True)
    assert heals(site, 2).incident.fallback is None


def test_a_joiner_that_keeps_dying_backs_off_and_then_the_round_restarts(site):
    _, second = start(site, 2, minReplicas=1)
    for count in range(5):
        site.until(lambda count=count: len(second.joiners) == count)
        site.call(second.kill, 1, 3)
    status = heals(site, 2)
    times = [when for when, _ in second.joiners]
    assert times[3] - times[2] > times[2] - times[1] >= 0.25
    assert status.counts == Counts(failures=1)
    assert status.incident.fallback.endswith("4 times: rank 1 (worker-1) exited with code 3")


@pytest.mark.parametrize(("what", "seconds"), [("replica", 30), ("setup", 150)])
def test_ranks_do_not_wait_without_a_limit(site, what, seconds):
    first, second = start(site, 2, monitor={"hangTimeoutSeconds": 5})
    site.call(first.tell, silent=True)
    site.hosts.why_short, second.setup_seconds = "no memory", 10_000
    site.call(second.end if what == "replica" else lambda: second.kill(1))
    waited = site.until(lambda: site.status().incident and site.status().incident.fallback)
    assert seconds <= waited < seconds + 30
    assert "cannot train without worker-1" in site.status().incident.fallback
    assert site.status().counts == Counts(failures=1)


def test_ranks_wait_for_a_new_replica_whose_imports_are_slow(site):
    _, second = start(site, 2)

    class Importing(InPlaceReplica):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.report |= {"ready": False, "waiting_for": "it is importing"}

    site.hosts.replica_class = Importing
    site.call(second.end)
    site.wait(60)
    site.call(site.replica(1).tell, ready=True)
    assert heals(site).incident.in_place


@pytest.mark.parametrize("culprit", [True, False])
def test_a_collective_that_fails_without_a_loss(site, culprit):
    replicas = start(site)
    stuck = replicas[: 2 if culprit else 3]
    for rank, each in enumerate(stuck):
        site.call(each.say, rank, broken=True)
    assert 10 <= site.until(lambda: "stacks" in replicas[0].order) < 11
    for rank, each in enumerate(replicas):
        file = "/paceline/train/in_place/membership.py" if each in stuck else "train.py"
        frames = [{"file": file, "line": 1, "function": "wait"}]
        stacks = [{"rank": rank, "pid": 1, "state": "waiting", "frames": frames}]
        site.call(each.tell, stacks=stacks, stacks_for=each.order["stacks"])
    status = heals(site, 1 if culprit else 2)
    assert (status.incident.reason, status.counts) == ("Hang", Counts(failures=1))
    assert [len(each.joiners) for each in replicas] == [0, 0, culprit]


def test_a_replica_moves_off_a_bad_node_while_the_others_train(site):
    replicas = start(site, 4, processes=2, minReplicas=2)
    for _ in range(2):
        site.call(replicas[3].kill, 7)
        assert heals(site).incident.in_place
    assert [each.gone is None for each in replicas] == [True, True, True, False]
    assert members(replicas[0]) == list(range(8))


def test_a_partial_preemption_keeps_the_round(site):
    replicas = start(site, 6, minReplicas=2)
    site.submit(manifest("urgent", replicas=4, resources={"cpu": 1}, spec={"priority": 5}))
    site.reaches("Running", "urgent")
    assert replicas[5].memberships[0]["leaving"] == [4, 5]
    status = site.status()
    assert (status.round, status.counts, members(replicas[0])) == (
        1,
        Counts(resizes=1),
        [0, 1, 2, 3],
    )


def test_the_end_of_training_with_an_absent_rank_restarts(site):
    first, second = start(site, 2, minReplicas=1)
    site.call(second.kill, 1)
    site.wait(1)
    site.call(first.finish)
    assert "a rank of worker-1 was absent" in heals(site, 2).incident.fallback


def test_a_new_controller_continues_a_recovery(site):
    replicas = start(site, minReplicas=1)
    site.call(replicas[0].kill, 0)
    site.wait(1)
    site.kill_controller()
    site.call(replicas[1].kill, 1)
    site.wait(60)
    site.start_controller()
    site.wait(1)
    assert heals(site).counts == Counts(failures=2)
    assert members(replicas[2]) == [0, 1, 2] and len(replicas[0].joiners) == 1


def start_with_hot_spare(site, **options):
    replicas = start(site, 2, spares=1, **options)
    site.until(lambda: site.status().roles["worker"].spares.hot)
    return *replicas, site.replica(2)


def test_a_promotion_that_was_stored_and_not_sent_is_completed_by_the_next_controller(site):
    first, second, spare = start_with_hot_spare(site)
    spare.is_frozen = True
    site.call(first.kill, 0)
    site.wait(0.1)
    site.kill_controller()
    spare.is_frozen = False
    site.start_controller()
    site.until(lambda: spare.ranks.get(0, {}).get("stage") == "training")
    assert [(each["version"], members(second)) for each in second.memberships[-1:]] == [(1, [0, 1])]
    assert (heals(site).counts, len(spare.starts)) == (Counts(failures=1), 1)


def test_a_spare_that_is_not_hot_yet_replaces_a_lost_pod_with_a_joiner(site):
    first, second = start(site, 2, spares=1)
    spare = site.replica(2)
    site.call(first.end, lost=True)
    site.wait(0.1)
    assert (spare.joiners[-1][1], spare.order["spare"], members(second)) == (0, False, [1])
    assert heals(site).roles["worker"].spares.indexes == "0"


def test_no_spare_takes_a_rank_whose_process_may_still_write(site):
    first, second, spare = start_with_hot_spare(site, policy={"gracePeriodSeconds": 60})
    site.call(first.tell, leaving=True)
    first.is_frozen = True
    site.wait(10)
    assert (members(second), spare.order["spare"]) == ([1], True)
    site.call(first.end)
    site.wait(0.1)
    assert (members(second), spare.order["spare"]) == ([0, 1], False)


@pytest.mark.parametrize("obstacle", ["", "its state is sharded"])
def test_a_spare_stays_warm_if_it_would_be_rank_0_or_the_job_has_an_obstacle(site, obstacle):
    first = start(site, 1 + bool(obstacle), spares=1)[0]
    site.call(first.say, 0, obstacle=obstacle)
    site.wait(60)
    assert not site.replica(1 + bool(obstacle)).living()
    assert site.status().message.endswith("1 of 1 spare ready")


@pytest.mark.parametrize(("seed", "spares"), [(n, n // 12 * (n % 2 + 1)) for n in range(18)])
def test_any_order_of_events_keeps_the_contract_and_ends_at_full_size(site, seed, spares):
    chance, size, failures = random.Random(seed), 3, 0
    processes, least = chance.choice([1, 2]), chance.choice([1, 3])
    options = {"minReplicas": least, "maxReplicas": 5, "policy": {"backoffLimit": -1}}
    start(site, size, processes, {"nodeFailureLimit": 0}, spares=spares, **options)
    for _ in range(30):
        replica = chance.choice(list(site.hosts.living["job"].values()))
        match chance.choice(["kill", "kill", "lose", "evict", "scale", "scale", "controller"]):
            case "kill" if replica.living():
                site.call(replica.kill, chance.choice(replica.living()))
                failures += 1
            case "lose":
                site.call(replica.end, lost=True)
            case "evict":
                site.call(replica.evict)
            case "scale":
                site.command(Scale(size := chance.randint(least, 5)))
            case "controller":
                site.kill_controller()
                site.start_controller()
        site.wait(chance.choice([0.001, 0.001, 0.5, 3, 8, 8]))
    site.wait(60)
    status, seen = site.status(), {}
    assert (status.reason, status.roles["worker"].active) == ("Running", size)
    assert status.counts.failures <= failures
    for told in (each for replica in site.hosts.created for each in replica.memberships):
        fixed = told["members"], told["world_size"], told["enough"]
        assert seen.setdefault((told["round"], told["version"]), fixed) == fixed
        assert max(rank for rank, _, _ in told["members"]) < told["world_size"]
    living = [each for each in site.hosts.living["job"].values() if each.living()]
    living = [each for each in living if not each.report["spare_rank"]]
    if spares and size > 1 and not status.group.in_place.spare_failures:
        assert status.roles["worker"].spares.hot == spares
    states = [state for each in living for state in each.ranks.values()]
    assert sorted(state["rank"] for state in states) == list(range(size * processes))
    assert {(state["stage"], state["exited"]) for state in states} == {("training", False)}
    assert all(each.task.cancelled() or not each.task.done() for each in site.hosts.created)
    for each in living:
        site.call(each.finish)
    site.reaches("Succeeded", round=status.round)
