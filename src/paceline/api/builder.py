"""Builds a native manifest in Python. `docs/reference/python.md` describes it, and it is public."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from paceline.api.documents import to_yaml
from paceline.api.manifest import API_VERSION, KIND, Job, RestartPolicy
from paceline.api.model import load
from paceline.api.overlay import pod_of
from paceline.api.status import format_time
from paceline.json_types import Json

Framework = Literal[
    "generic", "horovod", "jax", "mpi", "paddle", "pytorch", "tensorflow", "xgboost"
]
ConditionType = Literal[
    "Admitted", "Running", "Restarting", "Suspended", "Succeeded", "Failed", "Supervised"
]


class JobBuilder:
    """A job that never changes: each method returns a new builder, or raises ValueError.

    A method that takes `role` sets something for that role alone. Without it, the setting is for
    every role that has none of its own, even one that is added later.
    """

    __slots__ = ("_job", "_state")

    def __init__(
        self, name: str, *, namespace: str | None = None, framework: Framework = "pytorch"
    ) -> None:
        _check_choice("framework", framework, Framework)
        metadata = _given({"name": name, "namespace": namespace})
        self._set_state({"metadata": metadata, "spec": {"framework": framework}})

    def role(
        self,
        name: str,
        *,
        replicas: int | None = None,
        min_replicas: int | None = None,
        max_replicas: int | None = None,
        spares: int | None = None,
        processes: int | None = None,
        restart_policy: RestartPolicy | None = None,
        host_name: str | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> Self:
        """Adds a role, or changes the given fields of a role. Host names are `host_name`-INDEX."""
        fields: Json = {
            "replicas": replicas,
            "minReplicas": min_replicas,
            "maxReplicas": max_replicas,
            "spares": spares,
            "processes": processes,
            "restartPolicy": restart_policy,
        }
        if host_name is not None:
            fields["knownAs"] = {"host": f"{host_name}-$(PACELINE_INDEX)"}
        if annotations:
            fields["template"] = {"metadata": {"annotations": annotations}}
        return self._with({"roles": {name: _given(fields)}})

    def parallelism(self, replicas: int) -> Self:
        """Sets the size of the role `worker`, and adds that role if necessary."""
        return self.role("worker", replicas=replicas)

    def image(self, image: str, *, role: str | None = None) -> Self:
        """Sets the main container's image."""
        return self._for(role, {"image": image})

    def command(self, program: str, *arguments: str, role: str | None = None) -> Self:
        """Sets what is run, without a shell."""
        return self._for(role, {"command": _texts("command", program, *arguments)})

    def args(self, *arguments: str, role: str | None = None) -> Self:
        """Sets the words that follow the command, or else the image's entrypoint."""
        return self._for(role, {"args": _texts("args", *arguments)})

    def env(self, name: str, value: str, *, role: str | None = None) -> Self:
        """Sets an environment variable."""
        return self._for(role, {"env": {name: value}})

    def request(self, resource: str, amount: str | float, *, role: str | None = None) -> Self:
        """Requests a resource for each replica, as in `request("memory", "4Gi")`."""
        return self._for(role, {"resources": {resource: amount}})

    def node_selector(self, key: str, value: str, *, role: str | None = None) -> Self:
        """Restricts pods to the nodes that have this label."""
        _texts("node_selector", key, value)
        return self._for(role, {"template": {"spec": {"nodeSelector": {key: value}}}})

    def priority_class(self, name: str) -> Self:
        """Sets the `priorityClassName` of all pods."""
        _texts("priority_class", name)
        return self._for(None, {"template": {"spec": {"priorityClassName": name}}})

    def label(self, key: str, value: str) -> Self:
        """Labels the job."""
        return self._with({"metadata": {"labels": {key: value}}})

    def queue(self, name: str) -> Self:
        """Names the job's queue."""
        return self._with({"spec": {"queue": name}})

    def suspend(self, suspended: bool = True) -> Self:
        """Makes the job wait until it is resumed."""
        return self._with({"spec": {"runPolicy": {"suspend": suspended}}})

    def uid(self, uid: str) -> Self:
        """For tests: sets the uid, as a server would."""
        _texts("uid", uid)
        return self._with({"metadata": {"uid": uid}})

    def active(self, role: str, replicas: int) -> Self:
        """For tests: sets the number of a role's running replicas in the status."""
        self._check_role(role)
        if type(replicas) is not int or replicas < 0:
            raise ValueError(f"active: takes a whole number from 0 up, not {replicas!r}")
        return self._with({"active": {role: {"active": replicas}}})

    def condition(
        self, type: ConditionType, status: bool = True, *, reason: str = "", message: str = ""
    ) -> Self:
        """For tests: puts a condition in the status, in place of any of its type."""
        _check_choice("condition", type, ConditionType)
        _texts("condition", reason, message)
        if not isinstance(status, bool):
            raise ValueError(f"condition: its status is True or False, not {status!r}")
        fields = {"type": type, "status": str(status), "reason": reason or type, "message": message}
        return self._with({"conditions": {type: fields | {"lastTransitionTime": format_time(0)}}})

    def clone(self) -> Self:
        """Returns an equal builder."""
        return self._with({})

    @property
    def is_elastic(self) -> bool:
        """Whether any role may have more than one size."""
        return any(role.least < role.most for role in self._job.spec.roles.values())

    @property
    def gpus(self) -> int:
        """How many GPUs, of any vendor, all the replicas need together at the stated sizes."""
        return sum(
            (role.replicas + (role.spares or 0)) * int(amount)
            for name, role in self._job.spec.roles.items()
            for resource, amount in pod_of(self._job, name).resources.items()
            if resource.endswith("/gpu")
        )

    def build(self) -> dict[str, Any]:
        """Returns the manifest, as plain data that shares nothing with the builder."""
        state = self._state
        roles = {
            name: _role(_merged(state.get("every", {}), own))
            for name, own in state.get("roles", {"worker": {}}).items()
        }
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": state["metadata"]}
        manifest["spec"] = state["spec"] | {"roles": roles}
        conditions = list(state.get("conditions", {}).values())
        if status := _given({"conditions": conditions or None, "roles": state.get("active")}):
            manifest["status"] = status
        return _merged({}, manifest)

    def to_yaml(self) -> str:
        """Returns the manifest, as text for `paceline apply -f` or kubectl."""
        return to_yaml(self.build())

    def __eq__(self, other: object) -> bool:
        return self.build() == other.build() if isinstance(other, JobBuilder) else NotImplemented

    def __hash__(self) -> int:
        return hash((self._job.namespace, self._job.name))

    def __repr__(self) -> str:
        return f"<JobBuilder {self._job.name}: {', '.join(self._job.spec.roles)}>"

    def _set_state(self, state: Json) -> None:
        self._state = state
        # At every step, so that a traceback shows the call that is wrong.
        self._job: Job = load(Job, self.build())

    def _with(self, changes: Json) -> Self:
        new = copy.copy(self)
        new._set_state(_merged(self._state, changes))
        return new

    def _for(self, role: str | None, fields: Json) -> Self:
        if role is None:
            return self._with({"every": fields})
        self._check_role(role)
        return self._with({"roles": {role: fields}})

    def _check_role(self, role: str) -> None:
        if role not in self._state.get("roles", {}):
            raise ValueError(f"the role {role!r} has not been added; call .role({role!r}) first")


def _role(fields: Json) -> Json:
    if not (arguments := fields.pop("args", None)):
        return fields
    if "command" in fields:
        return fields | {"command": [*fields["command"], *arguments]}
    # In a template, Kubernetes halves every `$$`.
    container = {"name": "main", "args": [word.replace("$$", "$$$$") for word in arguments]}
    return _merged(fields, {"template": {"spec": {"containers": [container]}}})


def _merged(base: Json, changes: Mapping[str, Any]) -> Json:
    """Returns a deep merge that shares no value with its arguments."""
    result = copy.deepcopy(base)
    for key, value in changes.items():
        is_map = isinstance(value, Mapping)
        result[key] = _merged(result.get(key, {}), value) if is_map else copy.deepcopy(value)
    return result


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _texts(method: str, *values: object) -> list[object]:
    for value in values:
        if not isinstance(value, str):
            fix = "; unpack it with *" if isinstance(value, (list, tuple)) else ""
            raise ValueError(f"{method}: takes text, not {value!r}{fix}")
    return list(values)


def _check_choice(what: str, value: object, choices: object) -> None:
    if value not in (known := get_args(choices)):
        raise ValueError(f"{what}: {value!r} is not supported; use one of {', '.join(known)}")
