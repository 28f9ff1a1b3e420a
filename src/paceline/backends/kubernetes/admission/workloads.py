"""A job as a Workload of a real Kueue, and what Kueue's answer means. Pure."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.api.plan import Plan
from paceline.api.status import format_time
from paceline.backends.kubernetes.job_object import Owner
from paceline.json_types import Json
from paceline.lifecycle.pods.refusals import brief

FINALIZER = "kueue.x-k8s.io/resource-in-use"
JOB_UID = "kueue.x-k8s.io/job-uid"
_OF_POD = ("nodeSelector", "affinity", "tolerations", "priorityClassName", "runtimeClassName")
_OF_CONTAINER = ("name", "image", "restartPolicy")
# After any other eviction it is Kueue that says when the Workload waits again.
_REQUEUED_AT_ONCE = ("Preempted", "NodeFailures")


@dataclass(frozen=True)
class Rank:
    """A priority, and the class that it comes from, if Kueue knows that class."""

    value: int
    group: str = ""
    kind: str = ""
    name: str = ""

    def fields(self, version: str) -> Json:
        if not self.name:
            return {"priority": self.value}
        if version.endswith("beta1"):
            source = f"{self.group}/{self.kind.lower()}"
            named: Json = {"priorityClassName": self.name, "priorityClassSource": source}
        else:
            named = {
                "priorityClassRef": {"group": self.group, "kind": self.kind, "name": self.name}
            }
        return {"priority": self.value} | named


def new(owner: Owner, queue: str, plan: Plan, pods: Mapping[str, Json], rank: Json) -> Json:
    """`pods` has the spec of each role's pod."""
    digest = hashlib.sha256(owner.uid.encode()).hexdigest()[:5]
    metadata = owner.metadata(f"pacelinejob-{owner.name}-{digest}")
    metadata["labels"][JOB_UID] = owner.uid
    pod_sets = [each | {"template": _template(pods[each["name"]])} for each in sizes(plan)]
    return {
        "metadata": metadata | {"finalizers": [FINALIZER]},
        "spec": {"queueName": queue, "podSets": pod_sets, **rank},
    }


def sizes(plan: Plan) -> list[Json]:
    """Kueue admits part of one pod set at most, so the role with the widest range gets that."""
    roles = plan.roles
    widest = max(roles, key=lambda name: roles[name].desired - roles[name].least)
    return [
        {"name": name, "count": role.desired}
        | ({"minCount": role.least} if name == widest and role.least < role.desired else {})
        for name, role in roles.items()
    ]


def asks_for(workload: Json, plan: Plan) -> bool:
    asked = [
        {key: each[key] for key in ("name", "count", "minCount") if key in each}
        for each in workload["spec"]["podSets"]
    ]
    return asked == sizes(plan)


def _template(pod: Json) -> Json:
    """What Kueue counts and places by, and none of the job's commands or variables."""
    spec: Json = {key: pod[key] for key in _OF_POD if key in pod} | {"restartPolicy": "Never"}
    if "resources" in pod:
        spec["resources"] = _as_text(pod["resources"])
    for field in ("initContainers", "containers"):
        spec[field] = [
            {key: each[key] for key in _OF_CONTAINER if key in each}
            | {"resources": _as_text(each.get("resources", {}))}
            for each in pod.get(field, ())
        ]
    return {"spec": spec}


def _as_text(resources: Json) -> Json:
    """Unlike a pod, a Workload takes no number with a fraction."""
    return {
        kind: {name: str(amount) for name, amount in resources[kind].items()}
        for kind in ("requests", "limits")
        if kind in resources
    }


def condition(workload: Json, kind: str, status: str = "True") -> Json:
    conditions = workload.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def admission(workload: Json) -> Json:
    return dict(workload.get("status", {}).get("admission") or {})


def counts(workload: Json) -> dict[str, int]:
    """How many replicas of each role have quota."""
    asked = {each["name"]: each["count"] for each in workload["spec"]["podSets"]}
    given = admission(workload).get("podSetAssignments", ())
    return {each["name"]: each.get("count", asked.get(each["name"], 0)) for each in given}


def obstacle(workload: Json) -> str:
    """Why the job may not run. It follows "the job now"."""
    name = f"its Workload {workload['metadata']['name']}"
    if "deletionTimestamp" in workload["metadata"] or condition(workload, "Finished"):
        return f"waits for Kueue again, as {name} was ended"
    evicted = condition(workload, "Evicted")
    if evicted and admission(workload):
        return brief(f"waits for Kueue, which evicted it: {_words(evicted)}")
    if workload["spec"].get("active") is False:
        return f"waits for {name} to be made active"
    if admission(workload):
        return "" if condition(workload, "Admitted") else "waits for Kueue's admission checks"
    waits = f"waits for Kueue to admit it from {workload['spec'].get('queueName')}"
    pending = condition(workload, "QuotaReserved", "False")
    return brief(f"{waits}: {_words(pending)}") if pending else waits


def _words(found: Json) -> str:
    return str(found.get("message") or found.get("reason"))


def additions(workload: Json, flavors: Mapping[str, Json]) -> dict[str, Json]:
    """What each role's pods get from their flavors, whose specs are given, and from checks."""
    added: dict[str, Json] = {}
    status = workload.get("status", {})
    updates = [
        {"name": each["name"], "nodeSelector": spec.get("nodeLabels"), **spec}
        for each in admission(workload)["podSetAssignments"]
        for spec in (flavors[name] for name in sorted(set(each.get("flavors", {}).values())))
    ]
    for check in status.get("admissionChecks", ()):
        updates += check.get("podSetUpdates", ())
    for update in updates:
        for key in ("labels", "annotations", "nodeSelector", "tolerations"):
            if value := update.get(key):
                known: Any = added.setdefault(update["name"], {}).setdefault(key, type(value)())
                known.extend(value) if isinstance(value, list) else known.update(value)
    return added


def released(workload: Json, now: float) -> Json:
    """An evicted Workload's quota stays taken until its job's controller has written this."""
    evicted = condition(workload, "Evicted")
    reason, message = evicted["reason"], evicted.get("message", "")
    for kind, holds, why in [
        ("QuotaReserved", False, "Pending"),
        ("Admitted", False, "NoReservation"),
        ("PodsReady", False, "WaitForStart"),
        ("Requeued", reason in _REQUEUED_AT_ONCE, reason),
    ]:
        workload = noting(workload, kind, holds, why, message, now)
    del workload["status"]["admission"]
    return workload


def noting(workload: Json, kind: str, holds: bool, reason: str, message: str, now: float) -> Json:
    status = workload.get("status", {})
    noted = {
        "type": kind,
        "status": str(holds),
        "reason": reason,
        "message": message,
        "lastTransitionTime": format_time(now)[:19] + "Z",
        "observedGeneration": workload["metadata"]["generation"],
    }
    others = [each for each in status.get("conditions", ()) if each["type"] != kind]
    return workload | {"status": status | {"conditions": [*others, noted]}}


def letting_go(workload: Json) -> Json | None:
    """The merge patch that takes off our finalizer, if it is there."""
    metadata = workload["metadata"]
    if FINALIZER not in metadata.get("finalizers", ()):
        return None
    others = [each for each in metadata["finalizers"] if each != FINALIZER]
    return {"metadata": {"finalizers": others, "resourceVersion": metadata["resourceVersion"]}}
