"""Converts the replica specs of Kubeflow's kinds, which other operators also use, into roles."""

import copy
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from paceline.api.documents import Path
from paceline.api.manifest import CleanPolicy, RestartPolicy
from paceline.api.model import load
from paceline.api.pod import Container, PodTemplate
from paceline.errors import FieldError
from paceline.formats.foreign import Foreign, Translation
from paceline.json_types import Json

UNLIMITED = 100_000  # the most replicas that a role can have
NO_AUTOSCALER = "no autoscaler is created; let your own autoscaler scale the PacelineJob"

# A Go client writes an empty string for a policy that is not set.
_UNSET = BeforeValidator(lambda value: None if value == "" else value)
Restart = Annotated[RestartPolicy | None, _UNSET]
Clean = Annotated[CleanPolicy | None, _UNSET]
Size = Annotated[int, Field(ge=0, le=UNLIMITED)]


class ReplicaSpec(Foreign):
    replicas: Size = 1
    restart_policy: Restart = None
    template: Json = Field(default_factory=dict)


class Role:
    """One role of a job that is being built."""

    def __init__(
        self, job: Translation, name: str, source: ReplicaSpec, at: Path, main: str = ""
    ) -> None:
        """`main` names the main container. If there is no such container, the first is used."""
        self.name, self.source, self.at, self._job = name, source, at, job
        self._template = copy.deepcopy(source.template)
        self._containers = load(PodTemplate, self._template, (*at, "template")).spec.containers
        names = [each.name for each in self._containers]
        self._main_at = names.index(main) if main in names else 0
        self._labels: dict[str, str] = {}
        if not self._containers:
            problem = "has no container; add spec.containers, with an image and a command"
            raise FieldError((*at, "template"), problem)
        for key in [key for key in self._template if key not in ("metadata", "spec")]:
            del self._template[key]
            job.warn((*at, "template", key), "changes nothing: a template has metadata and spec")
        self._own_policy = self._template["spec"].pop("restartPolicy", None)
        job.put(f"roles.{name}", {"replicas": source.replicas, "template": self._template}, at)
        if len(names) > 1:
            self.put("mainContainer", self.main.name)

    @property
    def main(self) -> Container:
        return self._containers[self._main_at]

    @property
    def line(self) -> str:
        return " ".join([*self.main.command, *self.main.args])

    def put(self, path: str, value: Any, origin: Path | None = None) -> None:
        self._job.put(f"roles.{self.name}.{path}", value, origin or self.at)

    def require_one_replica(self) -> None:
        if self.source.replicas != 1:
            raise FieldError((*self.at, "replicas"), f"must be 1, not {self.source.replicas}")

    def label(self, labels: dict[str, str]) -> None:
        self._labels |= labels
        self.put("knownAs.labels", self._labels)

    def restart(self, policy: RestartPolicy) -> None:
        self.put("restartPolicy", policy, (*self.at, "restartPolicy"))
        if self._own_policy not in (None, "", policy, self.source.restart_policy):
            problem = f"changes nothing: the role's restartPolicy, {policy}, overrides it"
            self._job.warn((*self.at, "template", "spec", "restartPolicy"), problem)

    def resize_within(self, least: int, most: int, origin: Path) -> None:
        if least > most:
            raise FieldError(origin, f"the minimum, {least}, is above the maximum, {most}")
        size = min(max(self.source.replicas, least), most)
        if size != self.source.replicas:
            problem = f"is outside {least} to {most}, so the job starts with {size}"
            self._job.warn((*self.at, "replicas"), problem)
        self.put("replicas", size, (*self.at, "replicas"))
        self.put("minReplicas", least, origin)
        self.put("maxReplicas", most, origin)

    def set_variable(self, name: str, value: str) -> None:
        """Sets an environment variable, unless the template sets it."""
        if all(variable.name != name for variable in self.main.env):
            container = self._template["spec"]["containers"][self._main_at]
            container["env"] = [*(container.get("env") or []), {"name": name, "value": value}]

    def port_named(self, name: str) -> int | None:
        ports = (self.main.model_extra or {}).get("ports")
        if not isinstance(ports, list | None):
            at = (*self.at, "template", "spec", "containers", self._main_at, "ports")
            raise FieldError(at, "must be a list; write it as [{containerPort: 2222}]")
        named = (p for p in ports or () if isinstance(p, dict) and p.get("name") == name)
        return next((port.get("containerPort") for port in named), None)
