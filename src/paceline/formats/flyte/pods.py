"""Builds the pod template from which each of a task's roles starts."""

import copy

from paceline.api.documents import Path
from paceline.api.model import GPU, load
from paceline.api.pod import PodSpec
from paceline.errors import FieldError
from paceline.formats.flyte.messages import CommonReplicaSpec, Container, Resources, Task
from paceline.json_types import Json

_POD_SPEC = ("k8sPod", "podSpec")


class BasePod:
    def __init__(self, task: Task) -> None:
        if task.container and task.pod:
            raise FieldError(("k8sPod",), "a task has container or k8sPod, not both; remove one")
        self._at = ("k8sPod",) if task.pod else ("container",)
        target = task.pod or task.container or Container()
        if target.data_config.enabled:
            problem = "Paceline does not copy inputs and outputs; turn it off, and mount a volume"
            raise FieldError((*self._at, "dataConfig", "enabled"), problem)
        if isinstance(target, Container):
            self._template: Json = {"spec": {"containers": [_container(target)]}}
            self._main_at = 0
        else:
            self._template = copy.deepcopy({"spec": target.pod_spec})
            self._template["metadata"] = target.metadata.dump()
            name = target.primary_container_name or task.config.get("primary_container_name", "")
            self._main_at = _primary(target.pod_spec, name)
        self._extend(task)

    def _extend(self, task: Task) -> None:
        spec = self._template["spec"]
        main = spec["containers"][self._main_at]
        for at, other in enumerate(spec["containers"]):
            if other is not main and other.get("name") == task.type:
                problem = "the primary container is given this name; rename this container"
                raise FieldError((*_POD_SPEC, "containers", at, "name"), problem)
        main["name"] = task.type
        if account := task.security_context.run_as.service_account:
            spec["serviceAccountName"] = account
        if memory := task.extended_resources.shared_memory:
            limit = {"sizeLimit": memory.size_limit} if memory.size_limit else {}
            volume = {"name": memory.mount_name, "emptyDir": {"medium": "Memory", **limit}}
            mount = {"name": memory.mount_name, "mountPath": memory.mount_path}
            spec["volumes"] = [*(spec.get("volumes") or ()), volume]
            main["volumeMounts"] = [*(main.get("volumeMounts") or ()), mount]

    @property
    def origins(self) -> dict[Path, Path]:
        """The origin in the task of each path below a template."""
        if self._at == ("k8sPod",):
            return {(): self._at, ("spec",): _POD_SPEC}
        return {(): self._at, ("spec", "containers", 0): self._at}

    @property
    def line(self) -> tuple[list[str], list[str]]:
        """The main container's command, and its arguments."""
        main = self._template["spec"]["containers"][self._main_at]
        return main.get("command") or [], main.get("args") or []

    def for_role(
        self, role: CommonReplicaSpec, at: Path, command: list[str], args: list[str]
    ) -> Json:
        template = copy.deepcopy(self._template)
        main = template["spec"]["containers"][self._main_at]
        # flytekit leaves the command to an image that has no entry point.
        if args and not command and not args[0].startswith("-"):
            command, args = args, []
        main |= {"command": command, "args": args, "image": role.image or main.get("image")}
        main["resources"] = _resources(role.resources, (*at, "resources")) or main.get("resources")
        for key in [key for key, value in main.items() if not value]:
            del main[key]
        return template


def _primary(pod_spec: Json, name: str) -> int:
    names = [container.name for container in load(PodSpec, pod_spec, _POD_SPEC).containers]
    if name in names:
        return names.index(name)
    if len(names) == 1 and not name:
        return 0
    problem = (
        f"the primary container {name} is missing" if name else "set config.primary_container_name"
    )
    raise FieldError((*_POD_SPEC, "containers"), f"has {', '.join(names) or 'none'}; {problem}")


def _container(source: Container) -> Json:
    return {
        "image": source.image,
        "command": source.command,
        "args": source.args,
        "env": [{"name": each.key, "value": each.value} for each in source.env],
        "ports": [
            {"containerPort": each.container_port} | ({"name": each.name} if each.name else {})
            for each in source.ports
        ],
        "resources": _resources(source.resources, ("container", "resources")),
    }


def _resources(source: Resources, at: Path) -> Json:
    found: Json = {}
    for field, entries in [("requests", source.requests), ("limits", source.limits)]:
        amounts = found[field] = {}
        for index, entry in enumerate(entries):
            here = (*at, field, index)
            if not entry.name:
                problem = "must name a resource; use CPU, GPU, MEMORY or EPHEMERAL_STORAGE"
                raise FieldError((*here, "name"), problem)
            if entry.name in amounts:
                raise FieldError((*here, "name"), f"{entry.name} is given twice; remove one")
            if entry.name == GPU and not str(entry.value).isdecimal():
                raise FieldError((*here, "value"), f"must be a whole number, not {entry.value}")
            amounts[entry.name] = entry.value
        # A container has no storage of any other kind.
        if "storage" in amounts:
            amounts.setdefault("ephemeral-storage", amounts.pop("storage"))
    # Kubernetes refuses a request for GPUs that has no limit.
    if GPU in found["requests"]:
        found["limits"].setdefault(GPU, found["requests"][GPU])
    return {field: amounts for field, amounts in found.items() if amounts}
