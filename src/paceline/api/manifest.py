"""The native manifest. `docs/manifest.md` describes each field."""

from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic import model_validator as validator

from paceline.api.model import Model, Resources, Text, VariableName, load, matching
from paceline.api.pod import PodTemplate
from paceline.errors import FieldError

API_VERSION = "paceline.dev/v1"
KIND = "PacelineJob"

RestartPolicy = Literal["OnFailure", "Never", "Always", "ExitCode"]
CleanPolicy = Literal["Running", "None", "All"]


def _label(limit: int, *, ends: str = "[a-z0-9]") -> Any:
    # The strictest name made from a job's is that of its Service.
    return matching(
        rf"[a-z]([-a-z0-9]{{0,{limit - 2}}}{ends})?",
        f"use at most {limit} lower-case letters, digits and hyphens, "
        "begin with a letter, and end with a letter or digit",
    )


Count = Annotated[int, Field(ge=1, le=100_000)]
Seconds = Annotated[int, Field(ge=0, le=2**31 - 1)]
Deadline = Annotated[int, Field(ge=1, le=2**31 - 1)]
_SERVER_FIELDS = ("uid", "creationTimestamp", "deletionTimestamp", "resourceVersion", "generation")


class Metadata(Model):
    name: Annotated[str, _label(63)] | None = None
    generate_name: Annotated[str, _label(58, ends="[-a-z0-9]")] | None = None
    namespace: (
        Annotated[
            str,
            matching(
                r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?",
                "use at most 63 lower-case letters, digits and inner hyphens",
            ),
        ]
        | None
    ) = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)

    @validator(mode="before")
    @classmethod
    def _drop_what_get_adds(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key not in _SERVER_FIELDS}

    @validator(mode="after")
    def _is_named(self) -> "Metadata":
        if not self.name and not self.generate_name:
            raise FieldError(("name",), "this field is required; add it")
        return self


class Role(Model):
    replicas: Count = 1
    min_replicas: Count | None = None
    max_replicas: Count | None = None
    processes: Annotated[int, Field(ge=1, le=1024)] = 1
    command: Annotated[list[Text], Field(min_length=1)] | None = None
    env: dict[VariableName, Text] = Field(default_factory=dict)
    working_dir: Text | None = None
    image: str | None = None
    resources: Resources = Field(default_factory=dict)
    restart_policy: RestartPolicy = "OnFailure"
    template: dict[str, Any] = Field(default_factory=dict)
    main_container: str | None = None

    @property
    def least(self) -> int:
        return self.min_replicas or self.replicas

    @property
    def most(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def pod(self) -> PodTemplate:
        return load(PodTemplate, self.template, ("template",))

    @validator(mode="after")
    def _is_consistent(self) -> "Role":
        for name, wrong, fix in [
            ("minReplicas", self.least > self.replicas, "lower it or raise replicas"),
            ("maxReplicas", self.most < self.replicas, "raise it or lower replicas"),
        ]:
            if wrong:
                sizes = f"replicas is {self.replicas}, outside {self.least} to {self.most}"
                raise FieldError((name,), f"{sizes}; {fix}")
        names = [container.name for container in self.pod.spec.containers]
        if self.main_container and self.main_container not in names:
            known = ", ".join(names) or "none"
            raise FieldError(
                ("mainContainer",), f"the template has no such container; it has {known}"
            )
        return self


class RunPolicy(Model):
    backoff_limit: Annotated[int, Field(ge=-1, le=2**31 - 1)] = 3
    grace_period_seconds: Seconds = 30
    start_deadline_seconds: Deadline | None = None
    active_deadline_seconds: Deadline | None = None
    ttl_seconds_after_finished: Seconds | None = None
    clean_pod_policy: CleanPolicy = "Running"
    suspend: bool = False


class Monitor(Model):
    hang_timeout_seconds: Deadline | None = None


class Spec(Model):
    framework: str = "pytorch"
    roles: Annotated[dict[Annotated[str, _label(20)], Role], Field(min_length=1)]
    run_policy: RunPolicy = Field(default_factory=RunPolicy)
    monitor: Monitor = Field(default_factory=Monitor)
    queue: str | None = None
    priority: Annotated[int, Field(ge=-(2**31), le=2**31 - 1)] = 0
    autoscale: bool = False
    warm_start: bool = True


class Job(Model):
    api_version: Literal["paceline.dev/v1"]
    kind: Literal["PacelineJob"]
    metadata: Metadata
    spec: Spec

    @validator(mode="before")
    @classmethod
    def _drop_status(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if key != "status"}

    @property
    def name(self) -> str:
        return self.metadata.name or self.metadata.generate_name or ""

    @property
    def namespace(self) -> str:
        return self.metadata.namespace or "default"

    def with_metadata(self, **changes: Any) -> "Job":
        return self.model_copy(update={"metadata": self.metadata.model_copy(update=changes)})

    def with_spec(self, **changes: Any) -> "Job":
        return self.model_copy(update={"spec": self.spec.model_copy(update=changes)})

    def with_role(self, name: str, **changes: Any) -> "Job":
        changed = self.spec.roles[name].model_copy(update=changes)
        return self.with_spec(roles=self.spec.roles | {name: changed})

    def with_run_policy(self, **changes: Any) -> "Job":
        return self.with_spec(run_policy=self.spec.run_policy.model_copy(update=changes))

    def frozen_change(self, new: "Job") -> tuple[str, ...] | None:
        """The first field that differs in `new` and cannot change on a job that exists."""
        old_spec, new_spec = self.spec.dump(), new.spec.dump()
        for field in ("framework", "queue", "warmStart"):
            if old_spec.get(field) != new_spec.get(field):
                return ("spec", field)
        if old_spec["roles"].keys() != new_spec["roles"].keys():
            return ("spec", "roles")
        for name, role in new_spec["roles"].items():
            before = old_spec["roles"][name]
            for field in sorted({*role, *before} - {"replicas", "minReplicas", "maxReplicas"}):
                if role.get(field) != before.get(field):
                    return ("spec", "roles", name, field)
        return None
