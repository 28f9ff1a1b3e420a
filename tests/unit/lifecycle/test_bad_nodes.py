"""Moving off a node on which a job keeps failing."""

from dataclasses import replace

import pytest
from simulation import Rehearsal

from harness import manifest


class Cluster(Rehearsal):
    """Puts replica N on node N, or else on the first that is not avoided."""

    def __init__(self, nodes="ab", limit=-1, monitor=None, full=False, tied=False, **role):
        self.nodes, self.full, self.tied = nodes, full, tied
        spec = {"monitor": monitor}
        role.setdefault("replicas", len(nodes))
        super().__init__(manifest(policy={"backoffLimit": limit}, spec=spec, **role))

    def node_for(self, slot):
        own, avoided = self.nodes[slot[1]], self.status.avoided_nodes or ()
        if own not in avoided or self.tied:
            return own
        return None if self.full else next(node for node in self.nodes if node not in avoided)

    def reconcile(self, crash=False):
        for supervisor in self.supervisors.values():
            if supervisor.seen.blocked_reason and not self.status.avoided_nodes:
                supervisor.update(leaving=True)  # as the back end deletes a pod that shuns in vain
        return super().reconcile(crash)

    def places(self):
        return "".join(s.seen.node for _, s in sorted(self.supervisors.items()) if s.running)


@pytest.mark.parametrize("scope", [None, "Replica"])
@pytest.mark.parametrize(("limit", "failures"), [(None, 2), (1, 1), (3, 3)])
def test_it_moves_off_after_repeated_failures_whatever_they_are(scope, limit, failures):
    job = Cluster(monitor={"restartScope": scope, "nodeFailureLimit": limit})
    healthy = job.supervisors["worker", 0]
    for at in range(failures):
        assert (job.places(), job.status.avoided_nodes) == ("ab", None)
        job.fails("worker-1", f"RuntimeError: {'x' * at}")
    assert (job.places(), job.status.avoided_nodes) == ("aa", ("b",))
    assert job.supervisors["worker", 0] is healthy
    assert (job.status.counts.failures, job.status.counts.disruptions) == (failures, 0)
    assert "avoiding b" in job.status.message


def test_a_limit_of_0_turns_it_off():
    job = Cluster(monitor={"nodeFailureLimit": 0})
    for _ in range(4):
        job.fails()
    assert (job.places(), job.status.avoided_nodes) == ("ab", None)


def test_the_only_node_that_a_replica_can_have_is_never_avoided():
    job = Cluster("a")
    for _ in range(4):
        job.supervisors["worker", 0].seen = replace(job.supervisors["worker", 0].seen, pinned=True)
        job.fails("worker-0")
        assert not job.status.internal.failure_counts.node_failures
    assert job.status.counts.failures == 4


def test_an_error_that_follows_the_replica_clears_the_node():
    job = Cluster()
    seen = []
    for _ in range(6):
        job.fails()
        seen.append(job.status.avoided_nodes)
    assert seen == [None, ("b",), None, None, None, None]


def test_an_error_that_strikes_on_all_nodes_at_once_blames_none():
    job = Cluster("abcd")
    for _ in range(4):
        for supervisor in job.trainers():
            job.exits(supervisor, 1, "ValueError: no good")
        job.settle()
        job.wait(40)
        assert (job.places(), job.status.avoided_nodes) == ("abcd", None)


def test_up_to_half_of_the_nodes_are_avoided():
    job = Cluster("abcd")
    for index, avoided in [(3, ("d",)), (2, ("c", "d")), (1, None)]:
        job.fails(f"worker-{index}")
        job.fails(f"worker-{index}")
        assert job.status.avoided_nodes == avoided


def test_a_job_that_has_failed_blames_no_node():
    job = Cluster(limit=1)
    job.fails()
    job.fails()
    assert (job.status.phase, job.status.avoided_nodes) == ("Failed", None)


def test_with_no_room_elsewhere_it_goes_back():
    job = Cluster(full=True)
    job.fails()
    job.fails(then=10)
    assert (job.status.phase, job.status.avoided_nodes) == ("Restarting", ("b",))
    assert job.reconcile().wake == job.now + 5
    job.wait(5)
    assert (job.places(), job.status.avoided_nodes) == ("ab", None)


def test_an_elastic_job_would_rather_be_smaller():
    job = Cluster(full=True, minReplicas=1)
    job.fails()
    job.fails(then=1000)
    assert (job.status.phase, job.places(), job.status.avoided_nodes) == ("Running", "a", ("b",))


def test_a_replica_that_is_tied_to_the_node_runs_there():
    job = Cluster(tied=True)
    job.fails()
    job.fails()
    assert (job.status.phase, job.places(), job.status.avoided_nodes) == ("Running", "ab", None)
