"""Reads tasks in protobuf's binary form, which needs the package flyteidl."""

import json
import re
from importlib import import_module
from typing import Any

from paceline.api.documents import MAX_BYTES, Document, read_documents
from paceline.errors import InputError

_SUFFIXES = (".pb", ".binpb")
# A field's tag, which is a control character, within at most three messages that are field 1.
_BEGINNING = re.compile(rb"(\n[\x80-\xff]{0,3}[\x00-\x7f]){0,3}[\x08\x12]")
_MESSAGES = {
    "pytorch": "DistributedPyTorchTrainingTask",
    "tensorflow": "DistributedTensorflowTrainingTask",
    "mpi": "DistributedMPITrainingTask",
}


def is_binary(source: str, data: bytes) -> bool:
    return source.endswith(_SUFFIXES) or bool(_BEGINNING.match(data))


def read_document(source: str, data: bytes, task_type: str | None) -> Document:
    """Converts the bytes into a document. They do not name their type, so each type is tried."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        found = _template(data) or (task_type and _plugin_message(data, task_type))
    except ImportError as error:
        raise InputError(
            f"{source}: binary protobuf needs the package flyteidl ({error}); "
            "run `pip install 'paceline[flyte]'`, or save the task as JSON"
        ) from None
    if not found:
        hint = f" or {_MESSAGES[task_type]}" if task_type else "; a bare message needs --task-type"
        raise InputError(f"{source}: not a complete Flyte TaskSpec or TaskTemplate{hint}")
    # The JSON reader applies our limits, and converts a Struct's 80.0 into 80.
    return read_documents(source, json.dumps(found).encode())[0]


def _template(data: bytes) -> dict[str, Any]:
    in_spec = _parsed(data, "admin.task", "TaskSpec").get("template", {})
    for task in (in_spec, _parsed(data, "core.tasks", "TaskTemplate")):
        if "type" in task and task.keys() & {"custom", "container", "k8sPod", "sql"}:
            return dict(task)
    return {}


def _plugin_message(data: bytes, task_type: str) -> dict[str, Any]:
    """Parses either version. Version 1 has messages where version 0 has numbers."""
    newer = _parsed(data, f"plugins.kubeflow.{task_type}", _MESSAGES[task_type])
    if any(key.endswith("Replicas") for key in newer):
        return newer
    return _parsed(data, f"plugins.{task_type}", _MESSAGES[task_type])


def _parsed(data: bytes, module: str, name: str) -> dict[str, Any]:
    message = getattr(import_module(f"flyteidl.{module}_pb2"), name)()
    json_format = import_module("google.protobuf.json_format")
    try:
        message.ParseFromString(data)
        return dict(json_format.MessageToDict(message))
    except (import_module("google.protobuf.message").DecodeError, json_format.Error, ValueError):
        return {}
