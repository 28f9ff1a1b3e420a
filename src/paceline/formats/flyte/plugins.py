"""Converts a plugin's message into the spec of the Kubeflow object that Flyte would create."""

from paceline.api.documents import Path
from paceline.api.model import field_names, load
from paceline.errors import FieldError
from paceline.formats.flyte import messages
from paceline.formats.flyte.messages import CommonReplicaSpec, ReplicaSpec, Task, normalized
from paceline.formats.flyte.pods import BasePod
from paceline.formats.foreign import Translation, field_warnings

_CUSTOM = ("custom",)
_ELASTIC = (*_CUSTOM, "elasticConfig")
_REPLICA_SPECS = {
    "pytorch": "pytorchReplicaSpecs",
    "tensorflow": "tfReplicaSpecs",
    "mpi": "mpiReplicaSpecs",
}
# The fields of version 0 that version 1 does not have under the same name.
_COUNTS = {"Worker": ("workers", "num_workers"), "Launcher": ("num_launcher_replicas",)}
_RENDEZVOUS_BACKENDS = ("c10d", "static")


class Plugin:
    """Builds the Kubeflow object in `job`. `variables` are for every replica."""

    def __init__(self, task: Task, job: Translation, command: list[str]) -> None:
        self._task, self._job, self._pod = task, job, BasePod(task)
        self._command, self._args = self._pod.line
        self._command = self._command or command
        self._message = _load(task)
        self.variables: dict[str, str] = {}
        job.warnings += field_warnings(self._message, _CUSTOM)
        job.origins["spec",] = _CUSTOM
        job.put(_REPLICA_SPECS[task.type], {}, _CUSTOM)
        self._apply_run_policy()
        {"pytorch": self._pytorch, "tensorflow": self._tensorflow, "mpi": self._mpi}[task.type]()

    def _apply_run_policy(self) -> None:
        policy = getattr(self._message, "run_policy", None)
        # Protobuf cannot tell a zero from a field that is not set.
        given = policy.dump() if isinstance(policy, messages.RunPolicy) else {}
        known = {name: given.get(name) for name in field_names(messages.RunPolicy)}
        self._job.put("runPolicy", {name: each for name, each in known.items() if each})
        if 0 < (timeout := self._task.metadata.timeout) < (known["activeDeadlineSeconds"] or 2**31):
            self._job.put("runPolicy.activeDeadlineSeconds", timeout, ("metadata", "timeout"))

    def _pytorch(self) -> None:
        assert isinstance(self._message, (messages.PyTorchV0, messages.PyTorchV1))
        if (elastic := self._message.elastic_config) is None:
            self._add_single("Master")
            self._add("Worker")
            return
        if (master := self._role("Master"))[0].model_fields_set:
            self._job.warn(master[1], "changes nothing: an elastic task has only workers")
        size = self._role("Worker")[0].replicas or elastic.min_replicas or elastic.max_replicas
        self._add("Worker", size, required=True)
        policy = {
            "minReplicas": elastic.min_replicas,
            "maxReplicas": elastic.max_replicas,
            "maxRestarts": elastic.max_restarts or None,
            "nProcPerNode": elastic.nproc_per_node,
        }
        self._job.put("elasticPolicy", policy, _ELASTIC)
        self._job.origins["spec", "elasticPolicy", "nProcPerNode"] = (*_ELASTIC, "nprocPerNode")
        if (backend := elastic.rdzv_backend or "c10d") not in _RENDEZVOUS_BACKENDS:
            problem = f"no {backend} server is started, so the workers use c10d"
            self._job.warn((*_ELASTIC, "rdzvBackend"), problem)
            backend = "c10d"
        # flytekit starts an elastic agent inside its own process, where we cannot take it over.
        self.variables = {
            "PET_RDZV_BACKEND": backend,
            "PET_RDZV_ENDPOINT": "$(MASTER_ADDR):$(MASTER_PORT)",
        }

    def _tensorflow(self) -> None:
        for name in ("Chief", "PS", "Worker", "Evaluator"):
            self._add(name, required=name == "Worker")

    def _mpi(self) -> None:
        assert isinstance(self._message, (messages.MpiV0, messages.MpiV1))
        self._job.put("slotsPerWorker", self._message.slots or 1, (*_CUSTOM, "slots"))
        if isinstance(self._message, messages.MpiV1):
            self._add_single("Launcher", self._message.launcher_replicas.command)
            own = self._message.worker_replicas.command
            line = (self._pod.line[0], own) if own else ([], [])
        else:
            self._add_single("Launcher")
            line = [], self._task.config.get("worker_spec_command", "").split()
        self._add("Worker", required=True, line=line)

    def _role(self, name: str) -> tuple[CommonReplicaSpec, Path, Path]:
        """Returns a role's spec, the path of that spec, and the path of its count."""
        fields = type(self._message).model_fields
        wanted = (f"{name.lower()}_replicas", *_COUNTS.get(name, ()))
        if (field := next(filter(fields.__contains__, wanted), None)) is None:
            return CommonReplicaSpec(), _CUSTOM, _CUSTOM
        given, at = getattr(self._message, field), (*_CUSTOM, fields[field].alias or field)
        if not isinstance(given, ReplicaSpec):
            return CommonReplicaSpec(replicas=given), at, at
        if given.common:
            return given.common, (*at, "common"), (*at, "common", "replicas")
        return given, at, (*at, "replicas")

    def _add_single(self, name: str, args: list[str] | None = None) -> None:
        role, at, count_at = self._role(name)
        if name == "Launcher" and not (self._command or args or self._args):
            raise FieldError(at, "has no command; pass one, as in --command 'mpirun python a.py'")
        if role.replicas > 1:
            self._job.warn(count_at, f"changes nothing: a job has one {name.lower()}")
        self._add(name, 1, line=(self._command, args or self._args))

    def _add(
        self,
        name: str,
        size: int = 0,
        *,
        required: bool = False,
        line: tuple[list[str], list[str]] | None = None,
    ) -> None:
        role, at, count_at = self._role(name)
        if not (size := size or role.replicas):
            if required:
                raise FieldError(count_at, "must be at least 1, as this task needs workers")
            return
        template = self._pod.for_role(role, at, *(line or (self._command, self._args)))
        path = f"{_REPLICA_SPECS[self._task.type]}.{name}"
        self._job.put(path, {"restartPolicy": role.restart_policy, "template": template}, at)
        self._job.put(f"{path}.replicas", size, count_at)
        for inner, origin in self._pod.origins.items():
            self._job.origins["spec", *path.split("."), "template", *inner] = origin


def _load(task: Task) -> messages.Message:
    if task.type not in messages.PLUGINS:
        problem = f"{task.type[:40]!r} is not supported; use {', '.join(messages.PLUGINS)}"
        if task.type == "python-task":
            problem += " (flytekit gives this type to an Elastic task too, if it has nnodes=1)"
        raise FieldError(("type",), problem)
    if (version := task.task_type_version) > 1:
        raise FieldError(("taskTypeVersion",), f"must be 0 or 1, not {version}")
    model, other = (messages.PLUGINS[task.type][each] for each in (version, 1 - version))
    # Flyte ignores such a field, and runs a job that lacks the role.
    misplaced = {*map(normalized, other.model_fields)} - {*map(normalized, model.model_fields)}
    for key in task.custom:
        if normalized(key) in misplaced:
            problem = f"belongs to taskTypeVersion {1 - version}, and this task has {version}"
            raise FieldError((*_CUSTOM, key), problem)
    return load(model, task.custom, _CUSTOM)
