"""Builds the Kueue Workload of a job, and reads Kueue's answer from it. It is pure."""

import hashlib
from collections.abc import Mapping
from typing import Any

from paceline.api.plan import Plan
from paceline.api.status import format_time
from paceline.backends.kubernetes.job_object import Owner
from paceline.json_types import Json
from paceline.kube.api import Resource
from paceline.kube.resources import condition
from paceline.lifecycle.pods.refusals import brief

FINALIZER = "kueue.x-k8s.io/resource-in-use"
JOB_UID = "kueue.x-k8s.io/job-uid"
_OF_POD = ("nodeSelector", "affinity", "tolerations", "priorityClassName", "runtimeClassName")
_OF_CONTAINER = ("name", "image", "restartPolicy")
# After any other eviction, Kueue decides when the Workload is queued again.
_REQUEUED_AT_ONCE = ("Preempted", "NodeFailures")


def priority_of_class(version: str, kind: Resource, found: Json) -> Json:
    """Returns the fields of a Workload whose priority comes from a class that Kueue knows."""
    group, name = kind.group_version.split("/")[0], found["metadata"]["name"]
    priority = {"priority": found.get("value", 0)}
    if version.endswith("beta1"):
        source = f"{group}/{kind.kind.lower()}"
        return priority | {"priorityClassName": name, "priorityClassSource": source}
    return priority | {"priorityClassRef": {"group": group, "kind": kind.kind, "name": name}}


def new(owner: Owner, queue: str, plan: Plan, pods: Mapping[str, Json], priority: Json) -> Json:
    """Returns a new Workload. `pods` has the spec of each role's pod."""
    digest = hashlib.sha256(owner.uid.encode()).hexdigest()[:5]
    metadata = owner.metadata(f"pacelinejob-{owner.name}-{digest}")
    metadata["labels"][JOB_UID] = owner.uid
    pod_sets = [each | {"template": _template(pods[each["name"]])} for each in sizes(plan)]
    return {
        "metadata": metadata | {"finalizers": [FINALIZER]},
        "spec": {"queueName": queue, "podSets": pod_sets, **priority},
    }


def sizes(plan: Plan) -> list[Json]:
    """Returns the pod sets. Only one may have a `minCount`, so the widest range gets it.

    Only that role asks for its spares, because the job must never wait for them.
    """
    roles = plan.roles
    widest = max(roles, key=lambda n: (roles[n].desired - roles[n].least, roles[n].spares))
    counts = {name: role.desired + role.spares * (name == widest) for name, role in roles.items()}
    return [
        {"name": name, "count": counts[name]}
        | ({"minCount": role.least} if name == widest and role.least < counts[name] else {})
        for name, role in roles.items()
    ]


def asks_for(workload: Json, plan: Plan) -> bool:
    asked = [
        {key: each[key] for key in ("name", "count", "minCount") if key in each}
        for each in workload["spec"]["podSets"]
    ]
    return asked == sizes(plan)


def _template(pod: Json) -> Json:
    """Returns the fields that Kueue reads, with no commands or environment variables."""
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
    """Converts quantities to strings, because a Workload accepts no fractional number."""
    return {
        kind: {name: str(amount) for name, amount in resources[kind].items()}
        for kind in ("requests", "limits")
        if kind in resources
    }


def admission(workload: Json) -> Json:
    return dict(workload.get("status", {}).get("admission") or {})


def counts(workload: Json) -> dict[str, int]:
    """Returns how many replicas of each role have quota."""
    asked = {each["name"]: each["count"] for each in workload["spec"]["podSets"]}
    given = admission(workload).get("podSetAssignments", ())
    return {each["name"]: each.get("count", asked.get(each["name"], 0)) for each in given}


def obstacle(workload: Json) -> str:
    """Returns why the job may not run, in words that follow "the job", or an empty text."""
    name = f"its Workload {workload['metadata']['name']}"
    if "deletionTimestamp" in workload["metadata"] or condition(workload, "Finished"):
        return f"waits for Kueue again, because {name} has ended"
    evicted = condition(workload, "Evicted")
    if evicted and admission(workload):
        return brief(f"waits for Kueue, which evicted it: {_message(evicted)}")
    if workload["spec"].get("active") is False:
        return f"waits for {name} to be made active"
    if admission(workload):
        return "" if condition(workload, "Admitted") else "waits for Kueue's admission checks"
    waits = f"waits for Kueue to admit it from {workload['spec'].get('queueName')}"
    pending = condition(workload, "QuotaReserved", "False")
    return brief(f"{waits}: {_message(pending)}") if pending else waits


def _message(found: Json) -> str:
    return str(found.get("message") or found.get("reason"))


def additions(workload: Json, flavors: Mapping[str, Json]) -> dict[str, Json]:
    """Returns what each role's pods get from their flavors and from admission checks."""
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
    """Returns an evicted Workload without its quota, which stays taken until this is written."""
    evicted = condition(workload, "Evicted")
    reason, message = evicted["reason"], evicted.get("message", "")
    for kind, is_true, why in [
        ("QuotaReserved", False, "Pending"),
        ("Admitted", False, "NoReservation"),
        ("PodsReady", False, "WaitForStart"),
        ("Requeued", reason in _REQUEUED_AT_ONCE, reason),
    ]:
        workload = with_condition(workload, kind, is_true, why, message, now)
    del workload["status"]["admission"]
    return workload


def with_condition(
    workload: Json, kind: str, is_true: bool, reason: str, message: str, now: float
) -> Json:
    status = workload.get("status", {})
    new_condition = {
        "type": kind,
        "status": str(is_true),
        "reason": reason,
        "message": message,
        "lastTransitionTime": format_time(now)[:19] + "Z",
        "observedGeneration": workload["metadata"]["generation"],
    }
    others = [each for each in status.get("conditions", ()) if each["type"] != kind]
    return workload | {"status": status | {"conditions": [*others, new_condition]}}


def finalizer_patch(workload: Json) -> Json | None:
    """Returns the merge patch that removes our finalizer, or None if it is absent."""
    metadata = workload["metadata"]
    if FINALIZER not in metadata.get("finalizers", ()):
        return None
    others = [each for each in metadata["finalizers"] if each != FINALIZER]
    return {"metadata": {"finalizers": others, "resourceVersion": metadata["resourceVersion"]}}
