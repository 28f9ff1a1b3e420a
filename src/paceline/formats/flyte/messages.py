"""Defines Flyte's messages, in the JSON form of protobuf."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic import model_validator as validator

from paceline.api.model import NonNegative, Quantity, Text, VariableName, field_names
from paceline.api.pod import PodMetadata
from paceline.formats import replicas
from paceline.formats.foreign import EMPTY, Foreign, Ignored, in_any_case
from paceline.json_types import Json


def normalized(key: str) -> str:
    """Returns a key that is the same for all spellings of a field's name."""
    return key.replace("_", "").lower()


def _whole(value: Any) -> Any:
    """Converts a whole number that protobuf has written as a string or as a float."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}(\.0+)?", value):
        return int(value.partition(".")[0])
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _enum(meanings: dict[str, str], prefix: str = "") -> BeforeValidator:
    """Accepts a name after its `prefix`, or its number, which is its place in `meanings`."""

    def meaning(given: Any) -> str:
        for number, name in enumerate(meanings):
            if str(_whole(given)).upper() in (prefix + name, str(number)):
                return meanings[name]
        known = ", ".join(f"{prefix}{name} ({number})" for number, name in enumerate(meanings))
        raise ValueError(f"must be one of {known}, not {str(given)[:40]!r}")

    return BeforeValidator(meaning)


def _seconds(value: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?s", text := str(value)):
        raise ValueError(f"must be seconds, written like 3600s, not {text[:40]!r}")
    return math.ceil(float(text[:-1]))


_RESTART = {"NEVER": "Never", "ON_FAILURE": "OnFailure", "ALWAYS": "Always"}
_CLEAN = {"NONE": "None", "RUNNING": "Running", "ALL": "All"}
_RESOURCES = {
    "UNKNOWN": "",
    "CPU": "cpu",
    "GPU": "nvidia.com/gpu",
    "MEMORY": "memory",
    "STORAGE": "storage",
    "EPHEMERAL_STORAGE": "ephemeral-storage",
}
Size = Annotated[replicas.Size, BeforeValidator(_whole)]
Number = Annotated[NonNegative, BeforeValidator(_whole)]


class Message(Foreign):
    @validator(mode="before")
    @classmethod
    def _in_snake_case_too(cls, data: Any) -> Any:
        return in_any_case(data, field_names(cls), normalized) if isinstance(data, dict) else data


class ResourceEntry(Message):
    name: Annotated[str, _enum(_RESOURCES)] = ""
    value: Quantity


class Resources(Message):
    requests: list[ResourceEntry] = Field(default_factory=list)
    limits: list[ResourceEntry] = Field(default_factory=list)


class CommonReplicaSpec(Message):
    replicas: Size = 0
    image: str = ""
    resources: Resources = Field(default_factory=Resources)
    restart_policy: Annotated[str, _enum(_RESTART, "RESTART_POLICY_")] = "Never"


class ReplicaSpec(CommonReplicaSpec):
    common: CommonReplicaSpec | None = None


class MpiReplicaSpec(ReplicaSpec):
    command: list[Text] = Field(default_factory=list)


class RunPolicy(Message):
    clean_pod_policy: Annotated[str, _enum(_CLEAN, "CLEANPOD_POLICY_")] = "None"
    ttl_seconds_after_finished: Number = 0
    active_deadline_seconds: Number = 0
    backoff_limit: Number = 0


class ElasticConfig(Message):
    rdzv_backend: str = ""
    min_replicas: Size = 0
    max_replicas: Size = 0
    nproc_per_node: Size = 0
    max_restarts: Number = 0


class PyTorchV0(Message):
    workers: Size = 0
    elastic_config: ElasticConfig | None = None


class TensorFlowV0(Message):
    workers: Size = 0
    ps_replicas: Size = 0
    chief_replicas: Size = 0
    evaluator_replicas: Size = 0


class MpiV0(Message):
    num_workers: Size = 0
    num_launcher_replicas: Size = 0
    slots: Size = 0


class PyTorchV1(Message):
    worker_replicas: ReplicaSpec = Field(default_factory=ReplicaSpec)
    master_replicas: ReplicaSpec = Field(default_factory=ReplicaSpec)
    run_policy: RunPolicy = Field(default_factory=RunPolicy)
    elastic_config: ElasticConfig | None = None


class TensorFlowV1(Message):
    worker_replicas: ReplicaSpec = Field(default_factory=ReplicaSpec)
    ps_replicas: ReplicaSpec = Field(default_factory=ReplicaSpec)
    chief_replicas: ReplicaSpec = Field(default_factory=ReplicaSpec)
    evaluator_replicas: ReplicaSpec = Field(default_factory=ReplicaSpec)
    run_policy: RunPolicy = Field(default_factory=RunPolicy)


class MpiV1(Message):
    worker_replicas: MpiReplicaSpec = Field(default_factory=MpiReplicaSpec)
    launcher_replicas: MpiReplicaSpec = Field(default_factory=MpiReplicaSpec)
    run_policy: RunPolicy = Field(default_factory=RunPolicy)
    slots: Size = 0


# By a task's type, and then by its version.
PLUGINS: dict[str, tuple[type[Message], type[Message]]] = {
    "pytorch": (PyTorchV0, PyTorchV1),
    "tensorflow": (TensorFlowV0, TensorFlowV1),
    "mpi": (MpiV0, MpiV1),
}


class Identifier(Message):
    resource_type: Any = None
    project: Text = ""
    domain: Text = ""
    name: Text = ""
    version: Text = ""
    org: str = ""


class RetryStrategy(Message):
    retries: Number = 0


class TaskMetadata(Message):
    timeout: Annotated[int, BeforeValidator(_seconds)] = 0
    retries: RetryStrategy = Field(default_factory=RetryStrategy)
    discoverable: Annotated[bool, Ignored("no result is cached", unless=EMPTY)] = False
    pod_template_name: Annotated[str, Ignored("put the pod in k8sPod", unless=EMPTY)] = ""
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    # These are for Flyte's catalogue, console and scheduler, and flytekit always writes some.
    runtime: Any = None
    discovery_version: Any = None
    deprecated_error_message: Any = None
    interruptible: Any = None
    cache_serializable: Any = None
    cache_ignore_input_vars: Any = None
    tags: Any = None
    is_eager: Any = None
    generates_deck: Any = None


class Variable(Message):
    key: VariableName
    value: Text = ""


class Port(Message):
    container_port: Number
    name: str = ""


class DataConfig(Message):
    enabled: bool = False
    input_path: Any = None
    output_path: Any = None
    format: Any = None
    io_strategy: Any = None


class Container(Message):
    image: str = ""
    command: list[Text] = Field(default_factory=list)
    args: list[Text] = Field(default_factory=list)
    resources: Resources = Field(default_factory=Resources)
    env: list[Variable] = Field(default_factory=list)
    ports: list[Port] = Field(default_factory=list)
    data_config: DataConfig = Field(default_factory=DataConfig)
    config: Annotated[Any, Ignored("use env", unless=EMPTY)] = None
    architecture: Annotated[Any, Ignored("any node may be used", unless=EMPTY)] = None


class Pod(Message):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    pod_spec: Json
    data_config: DataConfig = Field(default_factory=DataConfig)
    primary_container_name: str = ""


class Identity(Message):
    service_account: str = Field(default="", alias="k8sServiceAccount")


class SecurityContext(Message):
    run_as: Identity = Field(default_factory=Identity)
    secrets: Annotated[Any, Ignored("mount the Secret in k8sPod", unless=EMPTY)] = None
    tokens: Annotated[Any, Ignored("no token is fetched", unless=EMPTY)] = None


class SharedMemory(Message):
    mount_path: Text = "/dev/shm"
    mount_name: str = "flyte-shared-memory"
    size_limit: str = ""


class ExtendedResources(Message):
    gpu_accelerator: Annotated[Any, Ignored("use a nodeSelector in k8sPod", unless=EMPTY)] = None
    shared_memory: SharedMemory | None = None


class Task(Message):
    type: str
    task_type_version: Number = 0
    id: Identifier = Field(default_factory=Identifier)
    metadata: TaskMetadata = Field(default_factory=TaskMetadata)
    interface: Any = None
    custom: Json = Field(default_factory=dict)
    container: Container | None = None
    pod: Pod | None = Field(default=None, alias="k8sPod")
    security_context: SecurityContext = Field(default_factory=SecurityContext)
    extended_resources: ExtendedResources = Field(default_factory=ExtendedResources)
    config: dict[str, Text] = Field(default_factory=dict)
