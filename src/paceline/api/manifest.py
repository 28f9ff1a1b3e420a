"""The native manifest. `docs/reference/manifest.md` describes each field."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field
from pydantic import model_validator as validator

from paceline.api.model import (
    Model,
    NonNegative,
    Positive,
    Priority,
    Resources,
    Text,
    VariableName,
    check_depth,
    load,
    matching,
)
from paceline.api.monitor import Monitor
from paceline.api.pod import PodTemplate
from paceline.errors import FieldError

API_VERSION = "paceline.dev/v1"
KIND = "PacelineJob"

FROZEN_IN_SPEC = (
    *("framework", "successPolicy", "tensorflow", "mpi", "queue", "warmStart", "keepState"),
)
SIZES = ("replicas", "minReplicas", "maxReplicas", "spares")  # all that can change in a live role

RestartPolicy = Literal["OnFailure", "Never", "Always", "ExitCode"]
CleanPolicy = Literal["Running", "None", "All"]


def _label(limit: int, *, ends: str = "[a-z0-9]") -> Any:
    # The strictest name made from a job's is that of its Service.
    return matching(
        rf"[a-z]([-a-z0-9]{{0,{limit - 2}}}{ends})?",
        f"use at most {limit} lower-case letters, digits and hyphens, "
        "begin with a letter, and end with a letter or digit",
    )


MOST_RETRIES = 2**31 - 1
Count = Annotated[int, Field(ge=1, le=100_000)]
# An API server accepts validation rules only over collections of a known size.
_MAX_ROLES = 32
_MAX_VARIABLES = 10_000
SERVER_FIELDS = ("uid", "creationTimestamp", "deletionTimestamp", "resourceVersion", "generation")
_NAMESPACE = matching(
    r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?",
    "use at most 63 lower-case letters, digits and inner hyphens",
)


class Metadata(Model):
    ignored_keys = SERVER_FIELDS
    name: Annotated[str, _label(63)] | None = None
    generate_name: Annotated[str, _label(58, ends="[-a-z0-9]")] | None = None
    namespace: Annotated[str, _NAMESPACE] | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)

    @validator(mode="after")
    def _is_named(self) -> "Metadata":
        if not self.name and not self.generate_name:
            raise FieldError(("name",), "this field is required; add it")
        return self


_REFERENCE = r"\$\(PACELINE_(JOB|ROLE|INDEX)\)"
_DNS_LABEL = rf"([a-z]|\$\(PACELINE_(JOB|ROLE)\))([-a-z0-9]|{_REFERENCE})*"
_HOST = matching(
    rf"{_DNS_LABEL}(\.{_DNS_LABEL})?",
    "write NAME or NAME.SUBDOMAIN, in lower-case letters, digits and hyphens",
)


class KnownAs(Model):
    host: Annotated[str, _HOST] | None = Field(
        default=None, description="A pod's host name, which resolves in its namespace."
    )
    labels: dict[str, str] = Field(default_factory=dict, description="Extra labels of each pod.")
    labels_of_first: dict[str, str] = Field(
        default_factory=dict, description="Extra labels of only the pod with index 0."
    )
    env: dict[VariableName, Text] = Field(
        default_factory=dict,
        max_length=100,
        description="Extra environment variables, which can refer to those of the framework.",
    )
    finalizer: (
        Annotated[str, matching(r"[a-z0-9.-]{1,253}/[-\w.]{1,63}", "write it as DOMAIN/NAME")]
        | None
    ) = Field(default=None, description="Also holds each pod until its result has been stored.")


class Role(Model):
    replicas: Count = Field(default=1, description="How many replicas the role has.")
    min_replicas: Count | None = Field(
        default=None, description="The fewest replicas that it runs with. Unset means replicas."
    )
    max_replicas: Count | None = Field(
        default=None, description="The most replicas that it can have. Unset means replicas."
    )
    spares: Annotated[int, Field(ge=0, le=1000)] | None = Field(
        default=None, description="Further replicas, which wait to replace a lost replica."
    )
    processes: int = Field(default=1, ge=1, le=1024, description="Ranks in each replica.")
    command: Annotated[list[Text], Field(min_length=1)] | None = Field(
        default=None,
        description="The program and its arguments, in place of the main container's.",
    )
    env: dict[VariableName, Text] = Field(
        default_factory=dict,
        max_length=_MAX_VARIABLES,
        description="Environment variables by name, which override the main container's.",
    )
    working_dir: Text | None = Field(default=None, description="The ranks' working directory.")
    image: str | None = Field(
        default=None, description="The main container's image. Not used locally."
    )
    resources: Resources = Field(
        default_factory=dict,
        description="What one replica needs, such as {cpu: 500m, memory: 4Gi, nvidia.com/gpu: 1}.",
    )
    restart_policy: RestartPolicy = Field(
        default="OnFailure",
        description="What follows an exit. OnFailure retries a failure, Never fails the job, "
        "Always restarts after success too, and ExitCode retries only codes of 128 and above.",
    )
    template: Annotated[dict[str, Any], AfterValidator(check_depth)] = Field(
        default_factory=dict,
        description="A whole pod template. The role's other fields override it.",
    )
    main_container: str | None = Field(
        default=None, description="The name of the template's container that runs the ranks."
    )
    port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        description="The port at which peers reach a pod, if the framework uses such a port.",
    )
    known_as: KnownAs | None = Field(
        default=None,
        description="The host name, labels and environment that another system gives a replica.",
    )
    helper: bool | None = Field(
        default=None,
        description="A helper role starts first, does not train, and runs until the job ends.",
    )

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
    backoff_limit: Annotated[int, Field(ge=-1, le=MOST_RETRIES)] | None = Field(
        default=None,
        description="How many failures are retried; -1 for all. "
        "Unset means none, or 3 for a script that uses paceline.train or keepState.",
    )
    grace_period_seconds: NonNegative = Field(
        default=30, description="The time from SIGTERM to SIGKILL on a planned stop."
    )
    start_deadline_seconds: Positive | None = Field(
        default=None, description="Fails a job that is admitted but cannot start for this long."
    )
    active_deadline_seconds: Positive | None = Field(
        default=None, description="Fails the job this long after status.startTime."
    )
    ttl_seconds_after_finished: NonNegative | None = Field(
        default=None, description="Deletes the job this long after it has ended."
    )
    clean_pod_policy: CleanPolicy = Field(
        default="Running",
        description="Which replicas are deleted when the job ends: Running, None or All.",
    )
    suspend: bool = Field(
        default=False, description="Stops the job and frees its resources until set to false."
    )


class TensorFlow(Model):
    dynamic_workers: bool = Field(
        default=False,
        description="Workers know only the servers and themselves, so they can join and leave.",
    )


class Mpi(Model):
    implementation: Literal["OpenMPI", "MPICH", "Intel"] = Field(
        default="OpenMPI", description="Decides the form of the hostfile's lines."
    )
    launcher_has_slots: bool = Field(
        default=False, description="The launcher runs ranks too, as many as its processes."
    )
    ssh_auth_mount_path: Annotated[str, matching(r"(/[^/\0:]+)+/?", "use an absolute path")] = (
        Field(
            default="/root/.ssh",
            description="Where the job's keys go, if workers run their own sshd.",
        )
    )


class Shards(Model):
    passes: Positive | None = Field(
        default=None, description="The number of passes over the data. It overrides the script."
    )


_DIRECTORY = matching(
    r"[^\0:]+(:[^\0:/][^\0:]*)*",
    "use the path of a directory; mount a remote storage and give its path",
)


class Spec(Model):
    framework: str = Field(
        default="pytorch", description="How the ranks connect, such as pytorch or generic."
    )
    roles: dict[Annotated[str, _label(20)], Role] = Field(
        min_length=1,
        max_length=_MAX_ROLES,
        description="The kinds of participant, by name. Most jobs have only worker.",
    )
    success_policy: Literal["Leader", "AllWorkers"] | None = Field(
        default=None,
        description="Whether the job is done when its first replica is, or only when all of its "
        "workers are. Unset means the framework's own rule.",
    )
    tensorflow: TensorFlow | None = Field(default=None, description="For framework: tensorflow.")
    mpi: Mpi | None = Field(default=None, description="For framework: mpi or horovod.")
    shards: Shards | None = Field(default=None, description="For the job's default shard queue.")
    run_policy: RunPolicy = Field(
        default_factory=RunPolicy, description="Retries, deadlines, suspension and clean-up."
    )
    monitor: Monitor = Field(default_factory=Monitor, description="How running ranks are watched.")
    queue: str | None = Field(
        default=None, description="The Queue, or Kueue's LocalQueue, whose quota the job uses."
    )
    priority: Priority = Field(
        default=0, description="A higher priority starts first, and may preempt."
    )
    priority_class: str | None = Field(
        default=None, description="A PriorityClass, whose value takes the place of priority."
    )
    pod_group: Literal["Volcano", "Coscheduling"] | None = Field(
        default=None, description="The scheduler for which the pods are put in a PodGroup."
    )
    autoscale: bool = Field(
        default=False,
        description="Lets the scheduler pick the job's size, from minReplicas to maxReplicas.",
    )
    warm_start: bool = Field(
        default=True,
        description="Starts Python ranks from a process that has already imported their libraries.",
    )
    keep_state: Annotated[str, _DIRECTORY] | None = Field(
        default=None,
        description="The directory in which an unchanged Lightning or Hugging Face Trainer saves "
        "its state, so that it resumes. On a cluster, it is on a volume that all pods share.",
    )


class Manifest(Model):
    """What all of our kinds have in common."""

    ignored_keys = ("status",)
    api_version: Literal["paceline.dev/v1"]
    kind: str
    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name or self.metadata.generate_name or ""

    @property
    def namespace(self) -> str:
        return self.metadata.namespace or "default"

    def with_metadata(self, **changes: Any) -> Self:
        return self.model_copy(update={"metadata": self.metadata.model_copy(update=changes)})


class Job(Manifest):
    kind: Literal["PacelineJob"]
    spec: Spec = Field(description="What to run, and how to keep it running.")

    def with_spec(self, **changes: Any) -> "Job":
        return self.model_copy(update={"spec": self.spec.model_copy(update=changes)})

    def with_role(self, name: str, **changes: Any) -> "Job":
        changed = self.spec.roles[name].model_copy(update=changes)
        return self.with_spec(roles=self.spec.roles | {name: changed})

    def with_run_policy(self, **changes: Any) -> "Job":
        return self.with_spec(run_policy=self.spec.run_policy.model_copy(update=changes))

    def frozen_change(self, new: "Job") -> tuple[str, ...] | None:
        """Returns the first field that differs in `new` and cannot change on a job that exists."""
        old_spec, new_spec = self.spec.dump(), new.spec.dump()
        for field in FROZEN_IN_SPEC:
            if old_spec.get(field) != new_spec.get(field):
                return ("spec", field)
        if old_spec["roles"].keys() != new_spec["roles"].keys():
            return ("spec", "roles")
        for name, role in new_spec["roles"].items():
            before = old_spec["roles"][name]
            for field in sorted({*role, *before} - set(SIZES)):
                if role.get(field) != before.get(field):
                    return ("spec", "roles", name, field)
        return None
