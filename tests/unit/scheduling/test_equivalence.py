"""A pass over the first jobs of each equivalence class must answer as a pass over all jobs does."""

from dataclasses import replace
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.api.plan import RolePlan
from paceline.api.status import Grant
from paceline.scheduling.equivalence import ClaimSet
from paceline.scheduling.model import Claim, ClusterResources, Node, Queue, Quota, Settings
from paceline.scheduling.scheduler import schedule


def claim(number, cpu=1, **fields):
    roles = {"worker": RolePlan(1, 1, resources={"cpu": Decimal(cpu)} if cpu else {})}
    return Claim(f"job-{number}", f"job-{number}", roles, created=number, **fields)


def cluster_with(*cpus, **queues):
    nodes = [Node(f"n{n}", {"cpu": Decimal(cpu)}) for n, cpu in enumerate(cpus)]
    return ClusterResources(nodes, queues=queues, ignores_unlisted=len(cpus) == 1)


def run_pass(claims, cluster, now=0):
    return claims.run_pass(cluster, lambda seen: schedule(seen, cluster, Settings(), now))


def set_of(claims):
    result = ClaimSet()
    for each in claims:
        result.put(each)
    return result


@settings(max_examples=60)
@given(
    kinds=st.lists(
        st.tuples(st.integers(1, 3), st.integers(0, 1), st.sampled_from("ab"), st.integers(1, 15)),
        min_size=1,
        max_size=5,
    ),
    cpus=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    strict=st.none() | st.booleans(),
    now=st.sampled_from([0, 10**6]),
)
def test_sizes_and_queues_are_those_of_a_pass_over_all_jobs(kinds, cpus, strict, now):
    quota = Quota(Decimal(sum(cpus) // 2))
    queue = Queue([{"": {"cpu": quota}}], cohort="all", strict=bool(strict))
    cluster = cluster_with(*cpus) if strict is None else cluster_with(*cpus, a=queue, b=queue)
    asked = [kind for *kind, count in kinds for _ in range(count)]
    coming = [claim(n, cpu, priority=p, queue=q) for n, (cpu, p, q) in enumerate(asked)]
    claims, grants = ClaimSet(), {}
    for step in range(6):
        for each in coming[step::3] if step < 3 else ():
            claims.put(each)
        result = run_pass(claims, cluster, now)
        whole = schedule(result.claims, cluster, Settings(), now)
        grants |= result.grants
        assert {key: grants[key].sizes for key in whole.grants} == {
            key: grant.sizes for key, grant in whole.grants.items()
        }
        assert result.queues == whole.queues
        for each in result.claims:
            nodes = each.nodes or result.scheduled.nodes.get(each.key, {})
            claims.put(
                replace(each, grant=grants[each.key], nodes=nodes if grants[each.key].sizes else {})
            )
        for each in [each for each in result.claims if each.grant.sizes][:2]:
            claims.remove(each.key)


def test_when_a_job_leaves_only_the_first_jobs_of_its_class_get_new_grants():
    claims, cluster = set_of(claim(n, cpu=n % 2) for n in range(1000)), cluster_with(2)
    grants = run_pass(claims, cluster).grants
    assert "0 free (in use by job-1, job-3)" in grants["job-5"].shortfall
    assert (grants["job-999"].reason, grants["job-999"].sizes) == ("WaitingInLine", {})
    claims.remove("job-1")
    grants = run_pass(claims, cluster).grants
    assert len(grants) < 20
    assert grants["job-5"].sizes


def test_a_whole_class_is_told_when_it_can_never_fit_and_when_it_can_again():
    claims = set_of(claim(n, cpu=4) for n in range(50))
    assert run_pass(claims, cluster_with(2)).grants["job-49"].reason == "NeverFits"
    assert run_pass(claims, cluster_with(4)).grants["job-49"].reason == "WaitingInLine"


def test_jobs_in_a_back_off_do_not_block_an_equal_job_behind_them():
    backing_off = Grant(timeouts=1, not_before=100)
    claims = set_of([*(claim(n, grant=backing_off) for n in range(10)), claim(10)])
    grants = run_pass(claims, cluster_with(4, 4)).grants
    assert [key for key, grant in grants.items() if grant.sizes] == ["job-10"]
    assert grants["job-9"].not_before == 100
