"""Nodes, other people's pods and other schedulers. Kueue's side is played by the tests."""

import contextlib

import pytest
import yaml
from queue_objects import applied, devices, nodes_of, ours

from cluster_harness import BUSYBOX, counts, in_busybox
from harness import ACTOR, PUBLISHED, manifest, until
from paceline.formats.kueue import QUEUE_LABEL
from paceline.kube.api import Resource
from paceline.kube.resources import (
    COSCHEDULING_GROUPS,
    DEFINITIONS,
    JOBS,
    KUEUE_VERSIONS,
    PODS,
    QUEUES,
    VOLCANO_GROUPS,
)

KUEUE_CRD = PUBLISHED / "kueue/workloads-crd.yaml"
WIDGET = "example.com/widget"
SLEEP = "trap exit TERM; sleep 600 & wait"
STEPS = "trap exit TERM; while sleep 0.2; do echo step $((n += 1)); done"
SPOT = {"key": "spot", "operator": "Exists"}


def definition(kind):
    """One that takes anything."""
    group, version = kind.group_version.split("/")
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        },
    }


@contextlib.contextmanager
def defined(user, kind, written=None):
    name = user.kube.create(DEFINITIONS, written or definition(kind))["metadata"]["name"]

    def is_served():
        return kind.plural in [each["name"] for each in user.kube.discover(kind.group_version)]

    try:
        until(is_served, pause=user.pause)
        yield
    finally:
        user.delete_jobs()
        user.kube.delete(DEFINITIONS, None, name)
        until(lambda: not is_served(), pause=user.pause)


def test_a_job_waits_for_a_node_of_its_flavor_and_gives_room_to_other_peoples_pods(user):
    name, (other, *_, node) = user.namespace, nodes_of(user)
    there = {"kubernetes.io/hostname": node}
    container = {"name": "a", "image": BUSYBOX, "command": ["sh", "-c", SLEEP]}
    container["resources"] = {"limits": {WIDGET: 1}}

    def start_service(pod):
        spec = {"containers": [container], "nodeSelector": there}
        user.kube.create(PODS, {"metadata": {"name": pod, "namespace": name}, "spec": spec})
        until(lambda: "nodeName" in user.kube.get(PODS, name, pod)["spec"], pause=user.pause)

    flavor = ours("Flavor", name, nodeLabels=there, tolerations=[SPOT])
    queue = ours("Queue", name, flavors=[{"name": name, "quota": {WIDGET: 9}}])
    with devices(user, WIDGET, **{other: 3, node: 2}), applied(user, flavor, queue):
        start_service("first")
        asks = {"framework": "generic", "resources": {WIDGET: 1}}
        user.apply(
            in_busybox(SLEEP, "huge", resources={"cpu": 5000}),
            in_busybox(STEPS, "pair", replicas=2, spec={"queue": name}, **asks),
        )
        assert user.reaches("Queued", "huge", reason="NeverFits")["replicas"] == 0
        assert user.reaches("Queued", "pair", reason="WaitingForCapacity")["replicas"] == 0
        elastic = {"minReplicas": 1, "spec": {"queue": name, "autoscale": True}}
        user.kube.delete(PODS, name, "first")
        user.reaches("Running", "pair")
        for pod in user.pods("pair"):
            assert (pod["spec"]["nodeName"], pod["spec"]["nodeSelector"]) == (node, there)
            assert SPOT in pod["spec"]["tolerations"]
        until(lambda: user.kube.get(QUEUES, None, name)["status"]["running"], pause=user.pause)
        user.apply(in_busybox(STEPS, "pair", replicas=2, **elastic, **asks))
        start_service("second")
        user.reaches("Running", "pair", counts=counts(resizes=1), replicas=1)
        until(lambda: "1" in user.status("pair")["grant"].get("rates", ()), pause=user.pause)


def test_a_queue_that_only_kubectl_would_take_admits_nothing_and_says_why(user):
    user.kube.create(QUEUES, ours("Queue", user.namespace, quota={"gpu": 1}))
    try:
        job = in_busybox(SLEEP)
        job["metadata"] |= {"namespace": user.namespace, "labels": {QUEUE_LABEL: user.namespace}}
        user.kube.create(JOBS, job)
        assert user.says("did you mean nvidia.com/gpu?")["phase"] == "Queued"
    finally:
        user.delete_jobs()
        user.kube.delete(QUEUES, None, user.namespace)


class Kueue:
    def __init__(self, user, kind):
        self.user, self.kind = user, kind

    def workloads(self):
        return self.user.kube.list(self.kind, self.user.namespace)

    def workload(self, **conditions):
        """The only one, once it has these conditions."""

        def find():
            for workload in self.workloads():
                held = workload.get("status", {}).get("conditions", [])
                if conditions.items() <= {c["type"]: c["status"] == "True" for c in held}.items():
                    return workload
            return None

        return until(find, self.workloads, pause=self.user.pause)

    def say(self, reason, status=None, **conditions):
        workload = self.workload()
        kept = workload.get("status", {}).get("conditions", [])
        said = {"reason": reason, "message": reason, "lastTransitionTime": "2026-01-01T00:00:00Z"}
        new = [said | {"type": kind, "status": str(holds)} for kind, holds in conditions.items()]
        status = {
            "conditions": [c for c in kept if c["type"] not in conditions] + new,
            **(status or {}),
        }
        place = self.user.namespace, workload["metadata"]["name"]
        self.user.kube.patch(self.kind, *place, {"status": status}, subresource="status")

    def reserve(self, count):
        given = {"name": "worker", "count": count, "flavors": {"cpu": "spot"}}
        admission = {"clusterQueue": "all", "podSetAssignments": [given]}
        self.say("QuotaReserved", {"admission": admission}, QuotaReserved=True, Evicted=False)


def defer_to_kueue(user, kind, name):
    kueue, slow = Kueue(user, kind), [*ACTOR, "on_term(lambda: None)"]
    sizes = {"replicas": 3, "minReplicas": 1, "resources": {"cpu": 0.01}}
    policy, spec = (
        {"backoffLimit": 0, "gracePeriodSeconds": 600},
        {"queue": "theirs", "priority": 5},
    )
    user.apply(manifest(name, framework="generic", command=slow, policy=policy, spec=spec, **sizes))
    workload = kueue.workload()
    (pod_set,) = workload["spec"]["podSets"]
    assert (workload["spec"]["queueName"], workload["spec"]["priority"]) == ("theirs", 5)
    assert (pod_set["name"], pod_set["count"], pod_set["minCount"]) == ("worker", 3, 1)
    assert pod_set["template"]["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "0.01"}
    uid = user.job(name)["metadata"]["uid"]
    assert workload["metadata"]["labels"]["kueue.x-k8s.io/job-uid"] == uid
    assert workload["metadata"]["ownerReferences"][0]["uid"] == uid
    kueue.reserve(1)
    assert user.says("admission checks", name)["phase"] == "Queued"
    assert not user.pods(name)
    kueue.say("Admitted", Admitted=True)
    (rank,) = user.ranks(1, 1, name)
    user.says("Kueue has admitted 1 of its 3", name)
    (pod,) = user.pods(name)
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
    assert SPOT in pod["spec"]["tolerations"]
    kueue.workload(PodsReady=True)

    kueue.say("Preempted", Evicted=True)
    until(lambda: user.events("term", job=name))
    assert kueue.workload(QuotaReserved=True)["status"]["admission"]
    user.tell(rank, "sys.exit(1)")
    released = kueue.workload(QuotaReserved=False, PodsReady=False, Requeued=True)
    assert "admission" not in released["status"]
    user.reaches("Queued", name, replicas=0)

    kueue.reserve(1)
    kueue.say("Admitted", Admitted=True)
    user.ranks(2, 1, name)
    assert user.finish(name)["counts"] == counts(disruptions=1)
    until(lambda: "finalizers" not in kueue.workload(Finished=True)["metadata"], pause=user.pause)
    user.delete_jobs()
    until(lambda: not kueue.workloads(), pause=user.pause)

    user.apply(in_busybox(SLEEP, name, spec={"queue": "theirs"}))
    uid = kueue.workload()["metadata"]["uid"]
    urgent = {"queue": "theirs", "priorityClass": "system-cluster-critical"}
    user.apply(in_busybox(SLEEP, name, spec=urgent))
    until(lambda: kueue.workload()["spec"]["priority"] == 2 * 10**9, user.jobs, pause=user.pause)
    assert kueue.workload()["metadata"]["uid"] == uid
    user("suspend", name)
    until(lambda: not kueue.workloads(), pause=user.pause)
    user("resume", name)
    kueue.workload()
    user.kubectl("delete", f"pj/{name}")
    until(lambda: not kueue.workloads(), pause=user.pause)


def published(kind):
    """Kueue's own definition, with that version alone. None where it is not at hand."""
    if not KUEUE_CRD.exists():
        return None
    written = yaml.load(KUEUE_CRD.read_text(), yaml.CSafeLoader)
    (served,) = (v for v in written["spec"]["versions"] if kind.group_version.endswith(v["name"]))
    written["spec"]["versions"] = [served | {"storage": True}]
    return written


@pytest.mark.extra
@pytest.mark.slow
def test_a_real_kueue_admits_and_evicts(user):
    """One version after the other, since a cluster has only one definition of a Workload."""
    spot = {"nodeLabels": {"kubernetes.io/os": "linux"}, "tolerations": [SPOT]}
    for version in KUEUE_VERSIONS:
        flavors = Resource(version, "resourceflavors", "ResourceFlavor", namespaced=False)
        workloads = Resource(version, "workloads", "Workload")
        with defined(user, flavors), defined(user, workloads, published(workloads)):
            written = flavors.typed({"metadata": {"name": "spot"}, "spec": spot})
            assert user.apply(written).stdout == "resourceflavor/spot created\n"
            defer_to_kueue(user, workloads, version.split("/")[1])
    if not KUEUE_CRD.exists():
        pytest.skip(f"passed, but Workloads were not checked against {KUEUE_CRD}, which is missing")


def test_kubectl_finds_other_projects_kinds_by_their_usual_names(user):
    volcanos = Resource("scheduling.volcano.sh/v1beta1", "queues", "Queue", namespaced=False)
    with defined(user, volcanos):
        user.kube.create(volcanos, {"metadata": {"name": "theirs"}})
        cache = "--cache-dir", user.folder
        for names in ("queues,priorityclasses", "queue,priorityclass"):
            found = user.kubectl("get", names, "-o", "name", *cache).split()
            assert "queue.scheduling.volcano.sh/theirs" in found
            assert "priorityclass.scheduling.k8s.io/system-node-critical" in found
        assert "doesn't have" in user.kubectl("get", "flavors", *cache, code=1)


@pytest.mark.parametrize(
    ("kind", "spec", "pod", "field", "key"),
    [
        (
            VOLCANO_GROUPS,
            {"podGroup": "Volcano"},
            {},
            "annotations",
            "scheduling.k8s.io/group-name",
        ),
        (
            COSCHEDULING_GROUPS,
            {},
            {"schedulerName": "scheduler-plugins-scheduler"},
            "labels",
            "scheduling.x-k8s.io/pod-group",
        ),
    ],
    ids=["volcano", "coscheduling"],
)
def test_another_scheduler_gets_a_pod_group_and_all_the_pods(user, kind, spec, pod, field, key):
    """They fit on no node, but that is for it to say."""
    queue = {"queue": "volcanos"} if kind is VOLCANO_GROUPS else {}
    sizes = {"replicas": 3, "minReplicas": 2, "resources": {"cpu": 500}}
    with defined(user, kind):
        user.apply(in_busybox(SLEEP, spec=spec | queue, template={"spec": pod}, **sizes))
        until(lambda: len(user.pods()) == 3, pause=user.pause)
        (group,) = user.kube.list(kind, user.namespace)
        assert group["spec"] == {"minMember": 2, "minResources": {"cpu": "1000"}, **queue}
        for made in user.pods():
            assert made["metadata"][field][key] == group["metadata"]["name"]
            assert made["spec"]["schedulerName"] == pod.get("schedulerName", "volcano")
        user("suspend", "job")
        until(lambda: not user.kube.list(kind, user.namespace), pause=user.pause)
        user("resume", "job")
        until(lambda: user.kube.list(kind, user.namespace), pause=user.pause)
