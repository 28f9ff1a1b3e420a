"""Reads a pod's object into the `PodInfo` that the operator keeps."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime

from paceline.api.pod import POD_VOLUMES
from paceline.api.reports import REPORT
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.replicas import secret_uses
from paceline.json_types import Json
from paceline.kube.resources import condition
from paceline.lifecycle.pods.refusals import brief
from paceline.lifecycle.pods.replica import PodInfo
from paceline.protocol.messages import Exit, Report
from paceline.supervisor.masking.mask import Mask
from paceline.supervisor.process.group import signal_name

_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_STARTING = ("PodInitializing", "ContainerCreating")
# The reasons for the end of a container that its node no longer finds.
_LOST = ("Unknown", "ContainerStatusUnknown")
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "was evicted",
    "PreemptionByScheduler": "was preempted",
    "DeletionByTaintManager": "was evicted by a taint",
    "DeletionByPodGC": "was lost",
    "TerminationByKubelet": "was evicted by its kubelet",
}
_OWN_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage limit")
_LOG_BYTES = 2048  # that the kubelet copies into a termination message
_MESH_PROXIES = {"istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"}
_NOT_STARTED = ("StartError", "ContainerCannotRun")


def read_pod(pod: Json) -> PodInfo:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    labels, notes = metadata["labels"], metadata.get("annotations", {})
    main_name = notes[conventions.MAIN_CONTAINER]
    main = next((c for c in status.get("containerStatuses", ()) if c["name"] == main_name), None)
    sidecars = {c["name"] for c in spec.get("initContainers", ()) if "restartPolicy" in c}
    names = [*sidecars, *(container["name"] for container in spec["containers"])]
    harmless = notes.get(conventions.HARMLESS_SIDECARS, "").replace(",", " ").split()
    inits = status.get("initContainerStatuses", [])
    failed = (c for c in inits if c["name"] not in sidecars and _terminated(c).get("exitCode"))
    ended = next(failed, main if _terminated(main) else None)
    rank = int(notes.get(conventions.RANK, -1))
    what = "" if rank >= 0 else "the supervisor"
    what = what if ended is None or ended is main else f"init container {ended['name']}"
    terminal = status.get("phase") in ("Succeeded", "Failed")
    lost = _terminated(ended).get("reason") in _LOST or (terminal and ended is None)
    waiting, blocked = _wait(pod, [*inits, *status.get("containerStatuses", ())], sidecars)
    deleting = "deletionTimestamp" in metadata
    written = next(each for each in spec["containers"] if each["name"] == main_name)
    probed = bool(written.keys() & {"livenessProbe", "startupProbe"})
    disruption = _disruption(pod, lost=lost)
    broken_limit = _broken_limit(
        pod, stopped_by_probe=probed and not disruption and _terminated(main).get("exitCode") == 143
    )
    source = written
    if ended is not None and ended is not main:
        source = next((c for c in spec.get("initContainers", ()) if c["name"] == ended["name"]), {})
    relays = source is written and conventions.RELAYS_SECRETS in notes
    private = relays or secret_uses.has_secrets(source, spec)
    credentials = secret_uses.written_credentials(source)
    exit_ = _exit(_terminated(ended), None if what else rank, what) if ended else None
    if exit_ and exit_.code and not _result(_terminated(ended)):
        is_private = private and _may_quote_secret(
            _terminated(ended), source, is_supervisor=rank < 0 and ended is main
        )
        exit_ = replace(exit_, tail=_masked(exit_.tail, credentials), private=is_private)
    running_inits = {c["name"] for c in inits if "running" in c["state"]}
    return PodInfo(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        job_uid=sys.intern(labels[conventions.UID]),
        job_name=sys.intern(labels.get(conventions.JOB, "")),
        slot=(sys.intern(labels[conventions.ROLE]), int(labels[conventions.INDEX])),
        incarnation=int(labels[conventions.INCARNATION]),
        credential=sys.intern(notes.get(conventions.CREDENTIAL, "")),
        authority=sys.intern(notes.get(conventions.AUTHORITY, "")),
        avoided_nodes=tuple(filter(None, notes.get(conventions.AVOIDS, "").split(","))),
        round=int(notes.get(conventions.ROUND, 0)),
        rank=rank,
        stopped=conventions.STOPPED in notes,
        at_gate=conventions.GATE_CONTAINER in running_inits,
        gate_is_open=conventions.GATE in notes,
        node=spec.get("nodeName", ""),
        node_address=status.get("hostIP", ""),
        address=status.get("podIP", ""),
        has_finalizer=conventions.FINALIZER in metadata.get("finalizers", ()),
        finalizers=tuple(conventions.finalizers(notes)),
        fenced=labels.get(conventions.STANDING) == "fenced",
        deletion_grace=metadata.get("deletionGracePeriodSeconds", 0) if deleting else None,
        has_deadline=spec.get("activeDeadlineSeconds") == 1,
        running=bool(main and "running" in main["state"]) and not terminal,
        last_seen_running=bool(main and "running" in main["state"]),
        # No kubelet will ever report on a pod that is deleted before it has a node.
        terminal=terminal or (deleting and "nodeName" not in spec),
        exit=exit_,
        container=ended["name"] if ended else main_name,
        writing_sidecar=_writing_sidecar(spec, main_name, harmless),
        mesh_proxy=min(_MESH_PROXIES.intersection(names).difference(harmless), default=""),
        private=private,
        written_credentials=credentials,
        result=_result(_terminated(main)) if rank < 0 else None,
        has_limits=probed or _has_limits(spec),
        broken_limit=broken_limit,
        disruption_reason="" if broken_limit else disruption,
        sandbox_pending=bool(condition(pod, "PodReadyToStartContainers", "False"))
        and ended is None,
        lost=lost and not broken_limit,
        waiting_for=waiting,
        blocked_reason=blocked,
    )


def _terminated(container: Json | None) -> Json:
    return dict(container["state"].get("terminated", {})) if container else {}


def _exit(terminated: Json, rank: int | None, what: str) -> Exit:
    code, when = terminated["exitCode"], terminated.get("finishedAt")
    return Exit(
        rank=rank,
        # A supervisor that ends by itself has failed, whatever its exit code is.
        code=code or int(what == "the supervisor"),
        time=datetime.fromisoformat(when).timestamp() if when else 0,
        signal=signal_name(code - 128) if 128 < code < 160 else "",
        what=what,
        tail="" if _result(terminated) else terminated.get("message", ""),
        # The runtime gives this reason if any process of the container was ever killed for memory.
        out_of_memory=terminated.get("reason") == "OOMKilled" and code == 137,
    )


def _may_quote_secret(terminated: Json, container: Json, *, is_supervisor: bool) -> bool:
    if terminated.get("reason") in _NOT_STARTED:  # the runtime quotes the program's name
        return "$(" in [*container.get("command", ()), *container.get("args", ()), ""][0]
    return bool(terminated.get("message")) or not is_supervisor


def _masked(message: str, credentials: tuple[str, ...]) -> str:
    if credentials and len(message.encode(errors="replace")) >= _LOG_BYTES:
        message = message.partition("\n")[2]  # the kubelet may have cut a value in this line
    return Mask(credentials).text(message)


def _result(terminated: Json) -> Report | None:
    with contextlib.suppress(ValueError, RecursionError):
        report = json.loads(terminated.get("message", ""))
        if isinstance(report, dict) and "state" in report:
            return REPORT.validate_python(report)
    return None


def _writing_sidecar(spec: Json, main_name: str, harmless: list[str]) -> str:
    """Finds a sidecar that can write to shared storage, or can upload the ranks' local files."""
    volumes = spec.get("volumes", ())
    shared = {each["name"] for each in volumes if POD_VOLUMES.isdisjoint(each)}
    local = {each["name"] for each in volumes if "emptyDir" in each or "ephemeral" in each}
    native = (each for each in spec.get("initContainers", ()) if "restartPolicy" in each)
    mounts = {c["name"]: c.get("volumeMounts", ()) for c in (*spec["containers"], *native)}
    outputs = local & _writable(mounts.pop(main_name, ()))
    for name, its in mounts.items():
        can_write = _writable(its) & shared or any(mount["name"] in outputs for mount in its)
        if can_write and name not in harmless:
            return str(name)
    return ""


def _writable(mounts: Iterable[Json]) -> set[str]:
    return {mount["name"] for mount in mounts if not mount.get("readOnly")}


def _has_limits(spec: Json) -> bool:
    limits = (c.get("resources", {}).get("limits", {}) for c in spec["containers"])
    return (
        "activeDeadlineSeconds" in spec
        or any("ephemeral-storage" in each for each in limits)
        or any("sizeLimit" in volume.get("emptyDir", {}) for volume in spec.get("volumes", ()))
    )


def _broken_limit(pod: Json, *, stopped_by_probe: bool) -> str:
    """Returns which limit of its own spec the pod has broken, which is not a disruption."""
    reason, message = (pod.get("status", {}).get(field, "") for field in ("reason", "message"))
    if reason == "DeadlineExceeded":
        return "it ran longer than its template's activeDeadlineSeconds"
    if reason == "Evicted" and _OWN_LIMIT.search(message):
        return brief(message)
    return "its liveness or startup probe failed" if stopped_by_probe else ""


def _disruption(pod: Json, *, lost: bool) -> str:
    status, node = pod.get("status", {}), pod["spec"].get("nodeName")
    where = f" from {node}" if node else ""
    deleting = "deletionTimestamp" in pod["metadata"]
    reason = status.get("reason")
    if status.get("phase") == "Failed" and reason not in (None, "DeadlineExceeded"):
        return brief(
            f"was ended by {node or 'the cluster'} ({reason}: {status.get('message', '')})"
        )
    # The condition is set first, and is removed again if no deletion follows.
    if (target := condition(pod, "DisruptionTarget")) and (
        deleting or target.get("reason") == "TerminationByKubelet"
    ):
        return _DISRUPTIONS.get(target.get("reason", ""), "was evicted") + where
    if deleting:
        return "had its pod deleted"
    return f"was lost with its node {node}" if lost else ""


def _wait(pod: Json, containers: list[Json], sidecars: set[str]) -> tuple[str, str]:
    """Returns what the pod waits for, and what blocks it until someone fixes that."""
    node = pod["spec"].get("nodeName")
    if not node:
        if refusal := condition(pod, "PodScheduled", "False"):
            why = refusal.get("message", "").partition(" preemption: ")[0] or refusal.get("reason")
            return "", brief(f"its pod cannot be scheduled: {why}")
        return "its pod is being scheduled", ""
    for container in containers:
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _BAD_IMAGE:
            why = waiting.get("message", waiting["reason"])
            return "", brief(f"the image {container['image']} cannot be pulled: {why}")
        if waiting and waiting.get("reason") not in _STARTING:
            why = waiting.get("message", waiting.get("reason"))
            return "", brief(f"its container {container['name']} cannot start: {why}")
    for container in pod.get("status", {}).get("initContainerStatuses", ()):
        if "running" in container["state"] and container["name"] == conventions.GATE_CONTAINER:
            return "its pod waits until every pod of its group has a node", ""
        if "running" in container["state"] and container["name"] not in sidecars:
            return f"its container {container['name']} is running", ""
    return f"its pod is starting on {node}", ""
