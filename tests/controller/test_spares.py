"""A spare waits beside the members, and takes a lost replica's place in the next round."""

import json

import pytest

from harness import launched, manifest
from paceline.api.commands import Resume, Scale, Suspend
from paceline.api.manifest import Job
from paceline.api.model import GPU
from paceline.api.status import Counts, SpareStatus
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults


def spares(site):
    return site.status().roles["worker"].spares


def start(site, ready=1, **role):
    site.submit(manifest(**{"replicas": 2, "spares": 1} | role))
    site.until(lambda: site.status().phase == "Running" and spares(site).ready == ready)


def numbers(replica):
    """The rank, the world size and the index that the replica's rank last started with."""
    order = replica.starts[-1][1]
    index = int(order["wiring"]["variables"]["PACELINE_INDEX"])
    return order["place"]["first_rank"], order["place"]["world_size"], index


def test_a_spare_starts_after_the_members_and_is_no_member(site):
    start(site)
    spare, status = site.replica(2), site.status()
    assert spare.incarnation > site.replica(0).incarnation
    assert (spare.starts, spare.order["place"]["first_rank"]) == ([], 1)
    assert (status.roles["worker"].active, spares(site)) == (2, SpareStatus(1, 1, 0, "2"))
    assert status.message == "training on 2 replicas; 1 of 1 spare ready"
    for index in (0, 1):
        site.call(site.replica(index).exit, 0)
    assert site.reaches("Succeeded") < 0.2
    site.until(lambda: not site.names())


@pytest.mark.parametrize("least", [1, 2])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_spare_takes_the_lost_replicas_numbers_and_is_replaced(site, lost, least):
    start(site, minReplicas=least)
    spare, survivor = site.replica(2), site.replica(1 - lost)
    site.call(site.replica(lost).end, lost=True)
    site.reaches("Running", round=2)
    assert (numbers(spare), numbers(survivor)) == ((lost, 2, lost), (1 - lost, 2, 1 - lost))
    site.kill_controller()
    site.start_controller()
    site.wait(60)
    assert (site.status().round, site.status().counts) == (2, Counts(disruptions=1))
    assert (spares(site), site.replica(lost).starts) == (SpareStatus(1, 1, 0, str(lost)), [])


def test_a_replica_whose_rank_failed_keeps_its_place(site):
    start(site)
    site.call(site.replica(1).exit, 1)
    site.reaches("Running", round=2)
    assert (numbers(site.replica(1)), site.replica(2).starts) == ((1, 2, 1), [])


def test_scaling_follows_the_ranks_after_a_promotion(site):
    start(site, minReplicas=1, maxReplicas=3)
    site.call(site.replica(0).end, lost=True)
    site.until(lambda: spares(site) == SpareStatus(1, 1, 0, "0"))
    spare = site.replica(0)
    site.command(Scale(3))
    site.reaches("Running", round=3)
    assert numbers(spare) == (2, 3, 2)
    site.command(Scale(1))
    site.reaches("Running", round=4)
    site.until(lambda: site.names() == ["worker-1", "worker-2"])
    assert (numbers(site.replica(2)), spares(site)) == ((0, 1, 0), SpareStatus(1, 1, 0, "1"))
    site.command(Suspend())
    site.until(lambda: not site.names())
    site.command(Resume())
    site.reaches("Running", round=5)
    assert numbers(site.replica(0)) == (0, 1, 0)


def test_a_spare_that_keeps_dying_backs_off_and_costs_the_job_nothing(site):
    start(site, policy={"backoffLimit": 0})
    for _ in range(8):
        site.call(site.replica(2).end)
        waited = site.until(lambda: "worker-2" in site.names())
    assert waited > 10
    site.call(site.replica(2).end)
    site.wait(1)
    assert "worker-2: it will be tried again, after the supervisor" in site.status().message
    assert (site.status().round, site.status().counts) == (1, Counts())


def test_a_spare_that_dies_between_rounds_spends_no_retry(site):
    start(site, policy={"backoffLimit": 0})
    site.hosts.why_short = "no process can be started"
    site.call(site.replica(2).tell, ready=False)
    site.call(site.replica(0).end, lost=True)
    site.until(lambda: site.status().group is None)
    site.call(site.replica(2).end)
    site.wait(1)
    site.hosts.why_short = ""
    site.reaches("Running", round=2)
    assert site.status().counts == Counts(disruptions=1)


def test_preemption_takes_the_spare_and_not_the_replica_that_was_a_spare(site):
    start(site, replicas=3, resources={GPU: 1})
    site.call(site.replica(0).end, lost=True)
    site.until(lambda: spares(site) == SpareStatus(1, 1, 0, "0"))
    site.submit(manifest("urgent", resources={GPU: 1}, spec={"priority": 1}))
    site.reaches("Running", "urgent")
    assert (site.names(), site.status().round) == (["worker-1", "worker-2", "worker-3"], 2)
    assert site.status().message.endswith("0 of 1 spare ready (there is no capacity for more)")


def test_the_leader_is_the_replica_with_the_first_rank(site):
    start(site, spec={"successPolicy": "Leader"})
    site.call(site.replica(0).end, lost=True)
    site.reaches("Running", round=2)
    site.call(site.replica(2).exit, 0)
    site.reaches("Succeeded")


def test_tensorflow_lists_no_spare_and_gives_a_promoted_spare_the_lost_task(site):
    def config(replica):
        return json.loads(replica.order["wiring"]["variables"]["TF_CONFIG"].format())

    start(site, framework="tensorflow")
    assert len(config(site.replica(0))["cluster"]["worker"]) == 2
    site.call(site.replica(0).end, lost=True)
    site.reaches("Running", round=2)
    assert [config(site.replica(n))["task"]["index"] for n in (2, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (manifest(spares=1, maxReplicas=2, spec={"autoscale": True}), "autoscale"),
        (manifest(spares=1, command=None, image="i"), "no `command`"),
        (manifest(spares=1, command=["train", "$(PACELINE_INDEX)"]), "ties each replica"),
        (manifest(spares=1, knownAs={"host": "a"}), "knownAs ties"),
        (manifest(spares=1, spec={"monitor": {"restartScope": "Replica"}}), "restart alone"),
        (launched(["horovodrun", "train"], framework="horovod", spares=1), "restart alone"),
    ],
)
def test_spares_are_refused_where_they_cannot_take_a_place(job, why):
    with pytest.raises(FieldError, match=why) as refusal:
        apply_defaults(Job.model_validate(job))
    assert refusal.value.path == ("spec", "roles", "worker", "spares")
