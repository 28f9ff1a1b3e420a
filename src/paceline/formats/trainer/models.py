"""Defines the fields of a TrainJob, of its runtime, and of the runtime's JobSet."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline.api.manifest import Count
from paceline.api.model import NonNegative, Positive
from paceline.formats.foreign import Foreign, Ignored, Source
from paceline.formats.replicas import NO_AUTOSCALER
from paceline.json_types import Json

GROUP = "trainer.kubeflow.org"
GROUP_VERSION = f"{GROUP}/v1alpha1"
STEP_LABEL = f"{GROUP}/trainjob-ancestor-step"
NO_BATCH_JOB, _NO_JOB_SET = "no batch Job is created", "no JobSet is created"
_MOST_PROCESSES = 1024
_OfBatchJob = Annotated[Any, Ignored(NO_BATCH_JOB)]
_OfJobSet = Annotated[Any, Ignored(_NO_JOB_SET)]
_RestartRule = Annotated[Any, Ignored("every failure restarts all nodes")]
_Resolves = Annotated[bool, Ignored("host names always resolve", unless=[True])]
_ALWAYS_INDEXED = Ignored("every node has an index", unless=["Indexed"])


def _processes(value: object) -> object:
    if isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 9:
        value = int(value)
    if value in ("auto", "cpu", "gpu") or (type(value) is int and 1 <= value <= _MOST_PROCESSES):
        return value
    wanted = f"auto, cpu, gpu or a number from 1 to {_MOST_PROCESSES}"
    raise ValueError(f"must be {wanted}, not {str(value)[:40]!r}")


Processes = Annotated[int | str | None, BeforeValidator(_processes)]


class Named(Foreign):
    name: str


class Labelled(Foreign):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class Metadata(Labelled):
    creation_timestamp: Any = None  # a Go client writes it, empty


class JobSpec(Foreign):
    template: Json = Field(default_factory=dict)
    parallelism: Count | None = None
    completions: Count | None = None
    completion_mode: Annotated[Literal["Indexed", "NonIndexed"], _ALWAYS_INDEXED] = "Indexed"
    backoff_limit: NonNegative = 6
    active_deadline_seconds: Positive | None = None
    backoff_limit_per_index: _OfBatchJob = None
    max_failed_indexes: _OfBatchJob = None
    pod_failure_policy: _OfBatchJob = None
    pod_replacement_policy: _OfBatchJob = None
    success_policy: _OfBatchJob = None
    ttl_seconds_after_finished: _OfBatchJob = None
    suspend: _OfBatchJob = None


class JobTemplate(Foreign):
    metadata: Metadata = Field(default_factory=Metadata)
    spec: JobSpec = Field(default_factory=JobSpec)


class Dependency(Named):
    status: Literal["Ready", "Complete"]


class ReplicatedJob(Named):
    template: JobTemplate = Field(default_factory=JobTemplate)
    replicas: NonNegative = 1
    depends_on: list[Dependency] = Field(default_factory=list)
    group_name: Annotated[str, Ignored(_NO_JOB_SET, unless=["", "default"])] = ""

    @property
    def step(self) -> str:
        return self.template.metadata.labels.get(STEP_LABEL, "")


class Network(Foreign):
    subdomain: str = ""
    enable_dns_hostnames: _Resolves = Field(default=True, alias="enableDNSHostnames")
    publish_not_ready_addresses: _Resolves = True


class SuccessPolicy(Foreign):
    operator: Literal["All", "Any"] = "All"
    target_replicated_jobs: list[str] = Field(default_factory=list)


class FailurePolicy(Foreign):
    max_restarts: NonNegative = 0
    restart_strategy: _RestartRule = None
    rules: _RestartRule = None


class Claim(Foreign):
    metadata: Json
    spec: Json


class Retention(Foreign):
    when_deleted: Literal["Delete", "Retain"] = "Delete"


class ClaimPolicy(Foreign):
    templates: list[Claim] = Field(default_factory=list)
    retention_policy: Retention = Field(default_factory=Retention)


class JobSetPatch(Foreign):
    replicated_jobs: list[ReplicatedJob] = Field(default_factory=list)


class JobSet(JobSetPatch):
    network: Network = Field(default_factory=Network)
    success_policy: SuccessPolicy = Field(default_factory=SuccessPolicy)
    failure_policy: FailurePolicy = Field(default_factory=FailurePolicy)
    volume_claim_policies: list[ClaimPolicy] = Field(default_factory=list)
    ttl_seconds_after_finished: NonNegative | None = None
    startup_policy: _OfJobSet = None
    coordinator: _OfJobSet = None
    managed_by: _OfJobSet = None
    suspend: Annotated[Any, Ignored("only the TrainJob's suspend applies")] = None


class JobSetTemplate(Foreign):
    metadata: Metadata = Field(default_factory=Metadata)
    spec: JobSet


class Elastic(Foreign):
    min_nodes: Count | None = None
    max_nodes: Count | None = None
    max_restarts: NonNegative | None = None
    metrics: Annotated[Any, Ignored(NO_AUTOSCALER)] = None


class Torch(Foreign):
    num_proc_per_node: Processes = None
    elastic_policy: Elastic | None = None


class Mpi(Foreign):
    num_proc_per_node: int = Field(default=1, ge=1, le=_MOST_PROCESSES)
    mpi_implementation: Literal["OpenMPI", "Intel", "MPICH"] = "OpenMPI"
    ssh_auth_mount_path: str = ""
    run_launcher_as_node: bool = False


class MlPolicy(Foreign):
    num_nodes: Count | None = None
    torch: Torch | None = None
    mpi: Mpi | None = None
    jax: Foreign | None = None
    xgboost: Foreign | None = None
    flux: Any = None


class Coscheduling(Foreign):
    schedule_timeout_seconds: NonNegative = 0


class PodGroupPolicy(Foreign):
    coscheduling: Coscheduling = Field(default_factory=Coscheduling)
    volcano: Any = None


class RuntimeSpec(Foreign):
    template: JobSetTemplate
    ml_policy: MlPolicy = Field(default_factory=MlPolicy)
    pod_group_policy: PodGroupPolicy = Field(default_factory=PodGroupPolicy)


class TrainingRuntime(Source):
    spec: RuntimeSpec


class RuntimeRef(Named):
    api_group: Literal["trainer.kubeflow.org"] = "trainer.kubeflow.org"
    kind: Literal["ClusterTrainingRuntime", "TrainingRuntime"] = "ClusterTrainingRuntime"


class Trainer(Foreign):
    image: str = ""
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[Json] = Field(default_factory=list)
    num_nodes: Count | None = None
    num_proc_per_node: Processes = None
    resources_per_node: Json = Field(default_factory=dict)


class Asset(Foreign):
    storage_uri: str = ""
    env: list[Json] = Field(default_factory=list)
    secret_ref: Named | None = None


class Initializer(Foreign):
    dataset: Asset | None = None
    model: Asset | None = None


class TemplatePatch(Foreign):
    metadata: Metadata = Field(default_factory=Metadata)
    spec: JobSetPatch = Field(default_factory=JobSetPatch)


class SpecPatch(Foreign):
    template: TemplatePatch = Field(default_factory=TemplatePatch)


class RuntimePatch(Foreign):
    manager: str = ""
    time: Any = None
    training_runtime_spec: SpecPatch = Field(default_factory=SpecPatch)


class Override(Foreign):
    target_jobs: list[Named]


class TemplateOverride(Override):
    metadata: Json = Field(default_factory=dict)
    spec: Json = Field(default_factory=dict)


class Spec(Labelled):
    runtime_ref: RuntimeRef
    trainer: Trainer = Field(default_factory=Trainer)
    initializer: Initializer = Field(default_factory=Initializer)
    runtime_patches: list[RuntimePatch] = Field(default_factory=list)
    pod_template_overrides: list[TemplateOverride] = Field(default_factory=list)
    pod_spec_overrides: list[Json] = Field(default_factory=list)  # an Override and a pod's spec
    suspend: bool = False
    active_deadline_seconds: NonNegative = 0
    managed_by: Annotated[str, Ignored("Paceline runs the job")] = ""


class TrainJob(Source):
    spec: Spec
