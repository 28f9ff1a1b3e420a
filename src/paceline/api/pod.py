"""The parts of a pod template that Paceline reads. The template itself is always kept whole."""

from typing import Annotated

from pydantic import ConfigDict, Field

from paceline.api.model import Model, Resources, Text, VariableName, matching

# The kinds of volume that are deleted with their pod.
POD_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image"}


class View(Model):
    model_config = ConfigDict(extra="allow")


class KeyReference(View):
    name: str
    key: str
    optional: bool = False


class FieldReference(View):
    field_path: str
    api_version: str = "v1"


class VariableSource(View):
    field_ref: FieldReference | None = None
    secret_key_ref: KeyReference | None = None
    config_map_key_ref: KeyReference | None = None


class Variable(View):
    name: VariableName
    value: Text = ""
    value_from: VariableSource | None = None


class Item(View):
    key: str
    path: str


class DataReference(View):
    name: str = ""
    secret_name: str = ""
    optional: bool = False
    items: list[Item] | None = None


class VariablesSource(View):
    prefix: str = ""
    secret_ref: DataReference | None = None
    config_map_ref: DataReference | None = None


class VolumeMount(View):
    name: str
    mount_path: Text
    sub_path: Text = ""


class Requirements(View):
    requests: Resources = Field(default_factory=dict)
    limits: Resources = Field(default_factory=dict)


class Container(View):
    name: Annotated[
        str, matching(r"[a-z0-9][-a-z0-9]{0,62}", "use lower-case letters, digits and hyphens")
    ] = "main"
    image: str = ""
    command: list[Text] = Field(default_factory=list)
    args: list[Text] = Field(default_factory=list)
    env: list[Variable] = Field(default_factory=list)
    env_from: list[VariablesSource] = Field(default_factory=list)
    working_dir: Text = ""
    resources: Requirements = Field(default_factory=Requirements)
    volume_mounts: list[VolumeMount] = Field(default_factory=list)
    restart_policy: str = ""


class HostPath(View):
    path: Text
    type: str = ""


class Volume(View):
    name: Annotated[str, matching(r"[a-z0-9][-a-z0-9]{0,62}", "use a DNS label")]
    secret: DataReference | None = None
    config_map: DataReference | None = None
    host_path: HostPath | None = None
    empty_dir: dict[str, object] | None = None


class PodSpec(View):
    containers: list[Container] = Field(default_factory=list)
    init_containers: list[Container] = Field(default_factory=list)
    volumes: list[Volume] = Field(default_factory=list)


class PodMetadata(View):
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class PodTemplate(View):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: PodSpec = Field(default_factory=PodSpec)
