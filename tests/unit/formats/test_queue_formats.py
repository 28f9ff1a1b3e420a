"""Queues, flavors and priority classes: what files become, and what jobs' names stand for."""

import re
from decimal import Decimal

import pytest
from queue_objects import group, kueues, ours

from harness import PUBLISHED, manifest
from paceline.api.documents import read_documents, to_yaml
from paceline.api.manifest import Job
from paceline.errors import InputError
from paceline.formats import read_bundle
from paceline.scheduling import model
from paceline.scheduling.catalog import Catalog

MANIFESTS = PUBLISHED / "manifests"
CPU = group(("spot", {"cpu": 4}))


def read(*documents):
    text = "---\n".join(map(to_yaml, documents))
    return read_bundle(read_documents("f", text.encode()))


def catalog(*documents):
    return Catalog(new for new, _, _ in read(*documents).sharing)


def cluster_queue(name="q", version="v1beta2", **spec):
    return kueues("ClusterQueue", name, version, spec={"namespaceSelector": {}} | spec)


def queued(known, labels=None, template=None, **spec):
    job = Job.model_validate(manifest(spec=spec, template=template or {}))
    return known.with_queue(model.Claim("uid", "job", {}), job, labels or {})


@pytest.mark.parametrize(
    ("version", "cohort", "stops"),
    [("v1beta1", "cohort", "Preempt"), ("v1beta2", "cohortName", "MayStopSearch")],
)
def test_all_of_a_cluster_queue_reaches_the_scheduler(version, cohort, stops):
    quotas = [("a", {"cpu": 9, "memory": "1Gi"}), ("b", {"cpu": "500m", "memory": 0})]
    spec = {
        cohort: "lab",
        "resourceGroups": [group(*quotas, borrowingLimit=0), group(("c", {"pods": 3}))],
        "queueingStrategy": "StrictFIFO",
        "stopPolicy": "Hold",
        "flavorFungibility": {"whenCanBorrow": "TryNextFlavor", "whenCanPreempt": stops},
        "preemption": {
            "withinClusterQueue": "LowerOrNewerEqualPriority",
            "reclaimWithinCohort": "Any",
            "borrowWithinCohort": {"policy": "LowerPriority", "maxPriorityThreshold": 0},
        },
    }
    written = cluster_queue(version=version, **spec)
    assert read(written).warnings == []
    first = {
        "a": {"cpu": model.Quota(9, 0), "memory": model.Quota(2**30, 0)},
        "b": {"cpu": model.Quota(Decimal("0.5"), 0), "memory": model.Quota(0, 0)},
    }
    assert catalog(written).cluster.queues["q"] == model.Queue(
        groups=[first, {"c": {"pods": model.Quota(3)}}],
        cohort="lab",
        strict=True,
        stop="Hold",
        preemption=model.Preemption("LowerOrNewerEqualPriority", "Any", "LowerPriority", 0),
        when_can_borrow="TryNextFlavor",
        when_can_preempt="MayStopSearch",
        exhaustive=True,
    )


def test_kueues_defaults_are_kept_and_ours_preempt():
    cluster = catalog(cluster_queue(), ours("Queue", "own", quota={"cpu": 2})).cluster
    assert cluster.queues["q"] == model.Queue([], exhaustive=True)
    assert cluster.queues["own"] == model.Queue(
        [{"": {"cpu": model.Quota(2)}}], preemption=model.Preemption("LowerPriority", "Any")
    )


def test_a_cohort_may_have_the_name_of_one_of_its_queues():
    cohort = kueues("Cohort", "lab", spec={"parentName": "firm", "resourceGroups": [CPU]})
    cluster = catalog(cohort, cluster_queue("lab", cohortName="lab")).cluster
    assert cluster.cohorts == {"lab": model.Cohort("firm", [{"spot": {"cpu": model.Quota(4)}}])}
    assert {name: queue.cohort for name, queue in cluster.queues.items()} == {"lab": "lab"}


def test_a_flavor_reaches_the_scheduler_and_the_pods():
    toleration = {"key": "spot", "operator": "Exists", "tolerationSeconds": 5}
    spec = {"nodeLabels": {"tier": "spot"}, "tolerations": [toleration]}
    spec["nodeTaints"] = [{"key": "cheap", "effect": "NoSchedule"}]
    known = catalog(kueues("ResourceFlavor", "spot", spec=spec))
    assert known.cluster.flavors["spot"] == model.Flavor(
        (("tier", "spot"),), (model.Taint("cheap"),), (model.Toleration("spot", "Exists"),)
    )
    assert known.pod_additions(["spot", ""]) == {
        "nodeSelector": {"tier": "spot"},
        "tolerations": [toleration],
    }


def test_what_changes_nothing_is_named():
    spec = {"fairSharing": {"weight": 2}, "admissionChecks": ["a"], "cohrt": "lab"}
    flavor = kueues("ResourceFlavor", "f", spec={"topologyName": "racks"})
    warned = [each.split(": ")[1] for each in read(cluster_queue(**spec), flavor).warnings]
    assert sorted(warned) == sorted(f"spec.{name}" for name in [*spec, "topologyName"])


@pytest.mark.parametrize(
    ("written", "said"),
    [
        (ours("Queue", "q", quota={"gpu": 1}), "spec.quota.gpu: unknown resource; did you mean nv"),
        (ours("Queue", "q", quota={"cpu": -1}), "spec.quota.cpu: -1 is not a quantity"),
        (ours("Queue", "q", qouta={}), "spec.qouta: unknown field; did you mean quota?"),
        (ours("Queue", "Q"), "metadata.name: "),
        (ours("Queue", "q", cohort="c", lendingLimit={"cpu": 1}), "lendingLimit.cpu: has no quota"),
        (
            ours("Queue", "q", quota={"cpu": 1}, flavors=[{"name": "a", "quota": {"cpu": 1}}]),
            "spec.flavors[0].quota.cpu: is in spec.quota too",
        ),
        (ours("QueueAlias", "q"), "spec.queue: this field is required"),
        (
            cluster_queue(resourceGroups=[group(("a", {"cpu": 1}), borrowingLimit=1)]),
            "spec.cohortName: a limit on borrowing or lending needs a cohort",
        ),
        (
            cluster_queue(
                cohortName="c", resourceGroups=[group(("a", {"cpu": 1}), lendingLimit=2)]
            ),
            "resources[0].lendingLimit: is more than nominalQuota",
        ),
        (
            cluster_queue(resourceGroups=[CPU | {"coveredResources": ["cpu", "memory"]}]),
            "resourceGroups[0].flavors[0].resources: must list each of coveredResources once",
        ),
        (cluster_queue(resourceGroups=[CPU, CPU]), "cpu is in an earlier group too"),
        (
            cluster_queue(resourceGroups=[CPU, group(("spot", {"pods": 1}))]),
            "spec.resourceGroups[1].flavors[0].name: is listed twice",
        ),
        (
            cluster_queue(preemption={"borrowWithinCohort": {"policy": "LowerPriority"}}),
            "spec.preemption.borrowWithinCohort: needs a queue that also reclaims",
        ),
        (kueues("WorkloadPriorityClass", "p", spec={"value": 1}), "value: this field is required"),
        (kueues("LocalQueue", "q", "v1alpha1"), "apiVersion: a LocalQueue has kueue.x-k8s.io/"),
    ],
)
def test_a_mistake_is_named_where_it_was_written(written, said):
    with pytest.raises(InputError, match=r"^f:\d+: ") as refusal:
        read(written)
    assert said in str(refusal.value)


def test_two_queues_of_one_name_are_refused():
    with pytest.raises(InputError, match="also the name of the Queue at f:1"):
        read(cluster_queue(), ours("Queue", "q"))


def test_a_name_is_an_alias_before_it_is_a_queue_and_default_takes_the_nameless():
    alias = kueues("LocalQueue", "a", spec={"clusterQueue": "b"})
    known = catalog(alias, ours("Queue", "a"), ours("Queue", "b"))
    assert [queued(known, queue=name).queue for name in ("a", "b", "c", None)] == [
        "b",
        "b",
        "c",
        "",
    ]
    assert queued(catalog(ours("Queue", "default"))).queue == "default"
    assert "the target of the alias a, to be defined" in queued(catalog(alias), queue="a").held


@pytest.mark.parametrize(
    ("selector", "admits"),
    [
        (None, False),
        ({}, True),
        ({"matchLabels": {"kubernetes.io/metadata.name": "default", "team": "a"}}, True),
        ({"matchLabels": {"team": "b"}}, False),
        ({"matchExpressions": [{"key": "team", "operator": "NotIn", "values": ["a"]}]}, False),
        ({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "team", "operator": "Exists"}]}, True),
    ],
)
def test_a_queue_admits_the_namespaces_that_it_selects(selector, admits):
    known = catalog(cluster_queue(namespaceSelector=selector))
    assert (queued(known, {"team": "a"}, queue="q").held == "") == admits


@pytest.mark.parametrize("policy", ["Hold", "HoldAndDrain"])
def test_an_alias_can_be_stopped_by_itself(policy):
    known = catalog(ours("QueueAlias", "a", queue="q", stopPolicy=policy), ours("Queue", "q"))
    claim = queued(known, queue="a")
    assert ("on hold" in claim.held, claim.drained) == (True, policy == "HoldAndDrain")
    assert not queued(known, queue="q").held


def test_priority_comes_from_the_class_then_the_number_then_the_pods_then_the_default():
    usual = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1}
    known = catalog(
        usual | {"metadata": {"name": "usual"}, "globalDefault": True},
        usual | {"metadata": {"name": "pods"}, "value": 2},
        kueues("WorkloadPriorityClass", "urgent", value=4),
    )
    pods = {"spec": {"priorityClassName": "pods"}}
    assert queued(known, template=pods, priority=3, priorityClass="urgent").priority == 4
    assert queued(known, template=pods, priority=3, priorityClass="absent").priority == 3
    assert queued(known, template=pods).priority == 2
    assert queued(known).priority == 1


@pytest.mark.extra
@pytest.mark.skipif(not MANIFESTS.is_dir(), reason=f"needs {MANIFESTS}")
def test_every_published_kueue_object_loads_and_converts_to_itself():
    head = re.compile("^apiVersion: kueue.x-k8s.io/", re.MULTILINE)
    files = [path for path in MANIFESTS.rglob("*.yaml") if head.search(path.read_text())]
    assert len(files) > 15
    for path in files:
        bundle = read_bundle(read_documents(path.name, path.read_bytes()))
        native = [new for new, _, _ in bundle.sharing]
        assert len(native) == len(head.findall(path.read_text())), path
        assert not [each for each in bundle.warnings if "unknown field" in each]
        assert [new for new, _, _ in read(*(each.dump() for each in native)).sharing] == native
        Catalog(native)
