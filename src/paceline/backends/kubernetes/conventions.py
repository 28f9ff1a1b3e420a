"""Names the labels, annotations and objects of a job, for the operator and for its clients.

All of these names are stored, so never change a name. The module imports nothing slow.
"""

import base64
import functools
import hashlib
import json

from paceline.json_types import Json

# Labels of all that a job owns; the last three are on pods only.
UID = "paceline.dev/uid"
JOB = "paceline.dev/job"
ROLE = "paceline.dev/role"
INDEX = "paceline.dev/index"
INCARNATION = "paceline.dev/incarnation"

# Holds a pod until its result has been stored. Jobs themselves have no finalizer.
FINALIZER = "paceline.dev/result"
# On a pod: the container whose output and exit are the replica's.
MAIN_CONTAINER = "kubectl.kubernetes.io/default-container"
# A label of pods. The job's Service selects "member"; a pod that was replaced is "fenced".
STANDING = "paceline.dev/standing"

# Annotations of pods.
AUTHORITY = "paceline.dev/authority"  # the certificate by which the supervisor knows its operator
CREDENTIAL = "paceline.dev/credential"  # SHA-256 of the token; the operator keeps no more than this
AVOIDS = "paceline.dev/avoids"  # the nodes that were lost or bad when it was made, joined by commas
FINALIZER_ALIAS = "paceline.dev/finalizer"  # a second finalizer, removed together with ours
ROUND = "paceline.dev/round"  # with the next three, only on a pod that runs unwrapped
RANK = "paceline.dev/rank"
GATE = "paceline.dev/gate"  # its whole group has been placed, so it may start
STOPPED = "paceline.dev/stopped"  # its deletion is the end of its round, not an eviction
# The pod relays the commands or the output of another role, which has Secrets or credentials.
RELAYS_SECRETS = "paceline.dev/relays-secrets"
# Set by a user in a template: the sidecars that a replacement need not wait for, joined by commas.
HARMLESS_SIDECARS = "paceline.dev/harmless-sidecars"
GATE_CONTAINER = "paceline-gate"

# Annotations of a job: what users have asked of it since they wrote its spec.
RESTART = "paceline.dev/restart"  # a new token for each request
STACKS = "paceline.dev/stacks"  # a new token for each request
STOP = "paceline.dev/stop"  # "grace" or "now": end the job as Cancelled
FAULT = "paceline.dev/fault"  # the latest fault of a drill; see `api/faults.py`
WORKDIR = "paceline.dev/workdir"  # the name of a Secret whose ARCHIVE_KEY is a .tar.gz of code
SCALED_FROM = "paceline.dev/scaled-from"  # JSON: each role's `replicas` when `spec.scale` was set
VACANT = "paceline.dev/vacant"  # JSON: the indexes removed by name, like {"worker": "1,3-4"}
SCALING = "paceline.dev/scaling"  # JSON, with a version: how far the latest scale request has got
ARCHIVE_KEY = "workdir.tar.gz"
# On the job of a served object, whose pods then take their host's name. JSON, with a version.
SERVED = "paceline.dev/served"
OUR_STATUS = "paceline"  # the field of a served object's status that its format does not have

# A label of the Secrets that came in a job's file, which `paceline-editor` may change and delete.
APPLIED_WITH_JOB = "paceline.dev/applied-with-job"

# Paceline may delete any object that has this label, so users must not put it on their objects.
INSTALLED = "paceline.dev/installed"

# The record is a ConfigMap. Besides "version", its keys are "tail.ROLE.INDEX.POD", and their text
# is in the form of a pod's log with `timestamps=true`. A supervisor begins each line of its own log
# with "[SOURCE, round N] ", where SOURCE is "rank N", "paceline" or the name of a helper process.
RECORD_VERSION = "1"
# Each named record is a ConfigMap of its own, with JSON under this key that has its own "version".
RECORD_KEY = "record.json"

_MAX_NAME = 63


@functools.lru_cache(maxsize=1024)  # the creation of a pod needs its name several times
def derived_name(stem: str, *identity: object) -> str:
    """Returns a DNS label that begins like `stem`, and that differs for each `identity`."""
    digest = hashlib.sha256(json.dumps([stem, *identity]).encode()).digest()
    letters = base64.b32encode(digest).decode().lower()
    # Two stems may be equal once they are cut, so the digest alone must make the name unique.
    suffix = letters[:6] if len(stem) + 7 <= _MAX_NAME else letters[:13]
    return f"{stem[: _MAX_NAME - len(suffix) - 1].rstrip('-')}-{suffix}"


def pod_name(job: str, uid: str, role: str, index: int, incarnation: int) -> str:
    """Returns a new name for each incarnation, because a lost pod may never disappear."""
    return derived_name(f"{job}-{role}-{index}", uid, incarnation)


def life_of(labels: dict[str, str]) -> str:
    """Returns the pod's generated name, which distinguishes pods that had the same exact name."""
    job, uid, role, *numbers = (labels.get(key, "") for key in (JOB, UID, ROLE, INDEX, INCARNATION))
    return pod_name(job, uid, role, *(int(each) if each.isdecimal() else -1 for each in numbers))


def exact_name(job: Json, role: str, index: int) -> str:
    """Returns the name that a served job's pod gets, unless another pod still has that name."""
    host = job["spec"]["roles"].get(role, {}).get("knownAs", {}).get("host", "").partition(".")[0]
    for name, value in {"JOB": job["metadata"]["name"], "ROLE": role, "INDEX": index}.items():
        host = host.replace(f"$(PACELINE_{name})", str(value))
    return str(host)


def is_our_definition(definition: Json) -> bool:
    """Checks the schema too, because a CRD that someone has applied over ours keeps our label."""
    schemas = (each.get("schema", {}) for each in definition["spec"].get("versions", ()))
    return INSTALLED in definition["metadata"].get("labels", {}) and all(
        "Paceline" in each.get("openAPIV3Schema", {}).get("description", "") for each in schemas
    )


def finalizers(annotations: dict[str, str]) -> list[str]:
    """Returns the finalizers of a pod that the operator must remove."""
    return [FINALIZER, *filter(None, [annotations.get(FINALIZER_ALIAS)])]


def own_name(job: Json) -> str:
    """Returns the name of the job's Service, and of the ConfigMap with its output."""
    return derived_name(job["metadata"]["name"], job["metadata"]["uid"])


def record_name(job: str, uid: str, name: str) -> str:
    return derived_name(f"{job}-{name}", uid, name)


def record_in(config_map: Json) -> Json | None:
    """Returns the record. Users can edit a ConfigMap, so an invalid record counts as absent."""
    try:
        return dict(json.loads(config_map["data"][RECORD_KEY]))
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def sizes(job: Json) -> dict[str, int]:
    """Returns each role's requested size. A scale request applies until `replicas` changes."""
    written, scale = _replicas(job), job["spec"].get("scale", {})
    try:
        before = dict(json.loads(job["metadata"].get("annotations", {})[SCALED_FROM]))
    except (KeyError, TypeError, ValueError, RecursionError):
        before = {}
    return {
        role: scale.get(role, replicas) if before.get(role, replicas) == replicas else replicas
        for role, replicas in written.items()
    }


def scale_patch(job: Json, wanted: dict[str, int]) -> Json:
    """Returns a merge patch that stores sizes. `kubectl scale` uses `spec.scale.worker`."""
    note = json.dumps(_replicas(job), sort_keys=True)
    return {"metadata": {"annotations": {SCALED_FROM: note}}, "spec": {"scale": wanted}}


def _replicas(job: Json) -> dict[str, int]:
    return {name: role.get("replicas", 1) for name, role in job["spec"]["roles"].items()}
