"""The little that the operator keeps of a pod, and what the pod's status means. Pure."""

import contextlib
import json
import re
import sys
from dataclasses import dataclass, replace
from datetime import datetime

from paceline.api.reports import REPORT
from paceline.api.status import Slot
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.replicas import secret_uses
from paceline.json_types import Json
from paceline.supervisor.group import signal_name
from paceline.supervisor.masking import Mask
from paceline.supervisor.protocol import Exit, Report

_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_ON_ITS_WAY = ("PodInitializing", "ContainerCreating")
# What a container is said to have ended with when its node lost track of it.
_VANISHED = ("Unknown", "ContainerStatusUnknown")
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "was evicted",
    "PreemptionByScheduler": "was preempted",
    "DeletionByTaintManager": "was evicted by a taint",
    "DeletionByPodGC": "was lost",
    "TerminationByKubelet": "was evicted by its kubelet",
}
_OWN_LIMIT = re.compile(r"exceeds the (total )?limit|exceeded its local ephemeral storage limit")
_MAX_MESSAGE = 300
_LOG_BYTES = 2048  # that the kubelet copies into a termination message
_NOT_STARTED = ("StartError", "ContainerCannotRun")


@dataclass(frozen=True, slots=True)
class Sighting:
    uid: str
    namespace: str
    name: str
    job: str  # its uid
    job_name: str
    slot: Slot
    incarnation: int
    credential: str
    authority: str
    avoids: tuple[str, ...]
    round: int  # with the next four, only of a pod that runs unwrapped
    rank: int
    stopped: bool
    at_gate: bool
    let_in: bool
    node: str
    node_address: str
    address: str
    held: bool  # by our finalizer
    finalizers: tuple[str, ...]  # all that go with it
    fenced: bool
    deletion_grace: int | None  # None unless it is being deleted
    has_deadline: bool
    running: bool  # its main container
    last_seen_running: bool  # by its kubelet, even if someone else has since marked the pod over
    over: bool  # every container
    exit: Exit | None  # of the main container, or of what kept it from starting
    container: str  # the one that `exit` is of, or else the main one
    private: bool  # its output may hold a Secret, whose value the operator does not know
    written_credentials: tuple[str, ...]  # in its spec
    result: Report | None  # the supervisor's last words
    limited: bool  # its own spec may have the kubelet end it
    fault: str  # how it has broken such a limit
    disruption: str
    unready: bool  # it has a node, but no volumes or no network yet
    vanished: bool  # it ended through no act of the job's, and with no real exit code
    waiting: str
    trouble: str

    @property
    def deleting(self) -> bool:
        return self.deletion_grace is not None


def sight(pod: Json) -> Sighting:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    labels, notes = metadata["labels"], metadata.get("annotations", {})
    main_name = notes[conventions.MAIN_CONTAINER]
    main = next((c for c in status.get("containerStatuses", ()) if c["name"] == main_name), None)
    sidecars = {c["name"] for c in spec.get("initContainers", ()) if "restartPolicy" in c}
    inits = status.get("initContainerStatuses", [])
    failed = (c for c in inits if c["name"] not in sidecars and _ending(c).get("exitCode"))
    ended = next(failed, main if _ending(main) else None)
    rank = int(notes.get(conventions.RANK, -1))
    what = "" if rank >= 0 else "the supervisor"
    what = what if ended is None or ended is main else f"init container {ended['name']}"
    over = status.get("phase") in ("Succeeded", "Failed")
    vanished = _ending(ended).get("reason") in _VANISHED or (over and ended is None)
    waiting, trouble = _wait(pod, [*inits, *status.get("containerStatuses", ())], sidecars)
    deleting = "deletionTimestamp" in metadata
    written = next(each for each in spec["containers"] if each["name"] == main_name)
    probed = bool(written.keys() & {"livenessProbe", "startupProbe"})
    disruption = _disruption(pod, vanished=vanished)
    fault = _fault(
        pod, stopped_by_probe=probed and not disruption and _ending(main).get("exitCode") == 143
    )
    source = written
    if ended is not None and ended is not main:
        source = next((c for c in spec.get("initContainers", ()) if c["name"] == ended["name"]), {})
    relays = source is written and conventions.RELAYS_SECRETS in notes
    private = relays or secret_uses.has_secrets(source, spec)
    credentials = secret_uses.written_credentials(source)
    exit_ = _exit(_ending(ended), None if what else rank, what) if ended else None
    if exit_ and exit_.code and not _result(_ending(ended)):
        is_private = private and _may_quote_secret(
            _ending(ended), source, is_supervisor=rank < 0 and ended is main
        )
        exit_ = replace(exit_, tail=_masked(exit_.tail, credentials), private=is_private)
    running_inits = {c["name"] for c in inits if "running" in c["state"]}
    return Sighting(
        uid=metadata["uid"],
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        job=sys.intern(labels[conventions.UID]),
        job_name=sys.intern(labels.get(conventions.JOB, "")),
        slot=(sys.intern(labels[conventions.ROLE]), int(labels[conventions.INDEX])),
        incarnation=int(labels[conventions.INCARNATION]),
        credential=sys.intern(notes.get(conventions.CREDENTIAL, "")),
        authority=sys.intern(notes.get(conventions.AUTHORITY, "")),
        avoids=tuple(filter(None, notes.get(conventions.AVOIDS, "").split(","))),
        round=int(notes.get(conventions.ROUND, 0)),
        rank=rank,
        stopped=conventions.STOPPED in notes,
        at_gate=conventions.GATE_CONTAINER in running_inits,
        let_in=conventions.GATE in notes,
        node=spec.get("nodeName", ""),
        node_address=status.get("hostIP", ""),
        address=status.get("podIP", ""),
        held=conventions.FINALIZER in metadata.get("finalizers", ()),
        finalizers=tuple(conventions.finalizers(notes)),
        fenced=labels.get(conventions.STANDING) == "fenced",
        deletion_grace=metadata.get("deletionGracePeriodSeconds", 0) if deleting else None,
        has_deadline=spec.get("activeDeadlineSeconds") == 1,
        running=bool(main and "running" in main["state"]) and not over,
        last_seen_running=bool(main and "running" in main["state"]),
        # No kubelet will ever report on one that is deleted before it has a node.
        over=over or (deleting and "nodeName" not in spec),
        exit=exit_,
        container=ended["name"] if ended else main_name,
        private=private,
        written_credentials=credentials,
        result=_result(_ending(main)) if rank < 0 else None,
        limited=probed or _has_limits(spec),
        fault=fault,
        disruption="" if fault else disruption,
        unready=bool(_condition(pod, "PodReadyToStartContainers", "False")) and ended is None,
        vanished=vanished and not fault,
        waiting=waiting,
        trouble=trouble,
    )


def brief(message: str) -> str:
    text = " ".join(message.split())
    return text if len(text) <= _MAX_MESSAGE else text[: _MAX_MESSAGE - 3] + "..."


def _ending(container: Json | None) -> Json:
    return dict(container["state"].get("terminated", {})) if container else {}


def _condition(pod: Json, kind: str, status: str) -> Json:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def _exit(ending: Json, rank: int | None, what: str) -> Exit:
    code, when, text = ending["exitCode"], ending.get("finishedAt"), ending.get("message", "")
    return Exit(
        rank=rank,
        # A supervisor that ends unasked has failed, whatever its code.
        code=code or int(what == "the supervisor"),
        time=datetime.fromisoformat(when).timestamp() if when else 0,
        signal=signal_name(code - 128) if 128 < code < 160 else "",
        what=what,
        tail="" if _result(ending) else text,
        # The runtime says this of a container in which any process was ever killed so.
        out_of_memory=ending.get("reason") == "OOMKilled" and code == 137,
    )


def _may_quote_secret(ending: Json, container: Json, *, is_supervisor: bool) -> bool:
    if ending.get("reason") in _NOT_STARTED:  # the runtime quotes the program's name
        return "$(" in [*container.get("command", ()), *container.get("args", ()), ""][0]
    return bool(ending.get("message")) or not is_supervisor


def _masked(message: str, credentials: tuple[str, ...]) -> str:
    if credentials and len(message.encode(errors="replace")) >= _LOG_BYTES:
        message = message.partition("\n")[2]  # the kubelet may have cut a value in this line
    return Mask(credentials).text(message)


def _result(ending: Json) -> Report | None:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(said := json.loads(ending.get("message", "")), dict) and "state" in said:
            return REPORT.validate_python(said)
    return None


def _has_limits(spec: Json) -> bool:
    limits = (c.get("resources", {}).get("limits", {}) for c in spec["containers"])
    return (
        "activeDeadlineSeconds" in spec
        or any("ephemeral-storage" in each for each in limits)
        or any("sizeLimit" in volume.get("emptyDir", {}) for volume in spec.get("volumes", ()))
    )


def _fault(pod: Json, *, stopped_by_probe: bool) -> str:
    """Taken for a disruption, one of these would restart the job for ever."""
    reason, message = (pod.get("status", {}).get(field, "") for field in ("reason", "message"))
    if reason == "DeadlineExceeded":
        return "it outlived its template's activeDeadlineSeconds"
    if reason == "Evicted" and _OWN_LIMIT.search(message):
        return brief(message)
    return "its liveness or startup probe failed" if stopped_by_probe else ""


def _disruption(pod: Json, *, vanished: bool) -> str:
    status, node = pod.get("status", {}), pod["spec"].get("nodeName")
    where = f" from {node}" if node else ""
    deleting = "deletionTimestamp" in pod["metadata"]
    reason = status.get("reason")
    if status.get("phase") == "Failed" and reason not in (None, "DeadlineExceeded"):
        return brief(
            f"was ended by {node or 'the cluster'} ({reason}: {status.get('message', '')})"
        )
    # The condition comes first, and is taken back if the deletion never follows.
    if (target := _condition(pod, "DisruptionTarget", "True")) and (
        deleting or target.get("reason") == "TerminationByKubelet"
    ):
        return _DISRUPTIONS.get(target.get("reason", ""), "was evicted") + where
    if deleting:
        return "had its pod deleted"
    return f"was lost with its node {node}" if vanished else ""


def _wait(pod: Json, containers: list[Json], sidecars: set[str]) -> tuple[str, str]:
    """What the pod is busy with, and what holds it up for good unless someone steps in."""
    node = pod["spec"].get("nodeName")
    if not node:
        if refusal := _condition(pod, "PodScheduled", "False"):
            why = refusal.get("message", "").partition(" preemption: ")[0] or refusal.get("reason")
            return "", brief(f"its pod cannot be scheduled: {why}")
        return "its pod is being scheduled", ""
    for container in containers:
        held = container["state"].get("waiting", {})
        if held.get("reason") in _BAD_IMAGE:
            why = held.get("message", held["reason"])
            return "", brief(f"the image {container['image']} cannot be pulled: {why}")
        if held and held.get("reason") not in _ON_ITS_WAY:
            why = held.get("message", held.get("reason"))
            return "", brief(f"its container {container['name']} cannot start: {why}")
    for container in pod.get("status", {}).get("initContainerStatuses", ()):
        if "running" in container["state"] and container["name"] == conventions.GATE_CONTAINER:
            return "its pod waits until all of its group have a node", ""
        if "running" in container["state"] and container["name"] not in sidecars:
            return f"its container {container['name']} is running", ""
    return f"its pod is starting on {node}", ""
