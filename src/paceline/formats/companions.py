"""Reads the objects that come with a job: Secrets, ConfigMaps, and others such as a Service."""

import base64
import binascii
from typing import Annotated, Any

from pydantic import Field

from paceline.api.documents import Document
from paceline.api.model import Model, matching
from paceline.api.pod import View
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, validated

_Key = Annotated[str, matching(r"(?!\.\.?$)[-\w.]{1,253}", "use letters, digits, -, _ and dots")]


class _Metadata(View):
    name: str
    namespace: str | None = None


class Companion(View):
    """An object that Paceline passes on to the cluster without reading it."""

    api_version: str
    kind: str
    metadata: _Metadata


def read(document: Document, bundle: Bundle) -> None:
    validated(Companion, document)
    bundle.sources.append(document)
    bundle.companions.append(document)


class DataObject(Model):
    api_version: str
    kind: str
    metadata: _Metadata
    type: str = ""
    immutable: bool = False
    # Checked below, where a message does not repeat the value.
    data: dict[_Key, Any] = Field(default_factory=dict)
    string_data: dict[_Key, Any] = Field(default_factory=dict)
    binary_data: dict[_Key, Any] = Field(default_factory=dict)


def read_data(document: Document, bundle: Bundle) -> None:
    source = validated(DataObject, document)
    entries = {}
    for field, values, encoded in [
        ("data", source.data, source.kind == "Secret"),
        ("binaryData", source.binary_data, True),
        ("stringData", source.string_data, False),
    ]:
        for key, value in values.items():
            if not isinstance(value, str):
                raise FieldError((field, key), "must be text; put it in quotes")
            try:
                raw = value.encode()
                raw = base64.b64decode(raw.replace(b"\n", b""), validate=True) if encoded else raw
            except binascii.Error:
                problem = "not base64; plain text goes in stringData"
                raise FieldError((field, key), problem) from None
            entries[key] = base64.b64encode(raw).decode()
    bundle.data[f"{source.kind}/{source.metadata.name}"] = entries
    bundle.sources.append(document)
