"""Provides the base models and the job builder for readers of other systems' files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, Field
from pydantic import model_validator as validator

from paceline.api.documents import Document, Path
from paceline.api.manifest import API_VERSION, KIND
from paceline.api.model import field_names
from paceline.api.pod import View
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, located, read_job, read_queue_object
from paceline.json_types import Json

T = TypeVar("T")

JOB, INDEX = "$(PACELINE_JOB)", "$(PACELINE_INDEX)"
_METADATA = ("name", "generateName", "namespace", "labels", "annotations")
_FROM_A_SERVER = (
    *("uid", "creationTimestamp", "deletionTimestamp", "resourceVersion", "generation"),
    *("managedFields", "ownerReferences", "selfLink", "deletionGracePeriodSeconds"),
)
# Kept by a server only if a client has applied the file, and then as big as all the rest.
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def in_any_case(
    given: Mapping[str, T], known: list[str], fold: Callable[[str], str] = str.lower, at: Path = ()
) -> dict[str, T]:
    """Returns `given` with each known key in its known spelling."""
    spellings = {fold(name): name for name in known}
    found: dict[str, str] = {}
    for key in given:
        if (other := found.setdefault(spellings.get(fold(key), key), key)) != key:
            raise FieldError((*at, key), f"given twice, also as {other}; remove one")
    return {name: given[key] for name, key in found.items()}


class Foreign(View):
    """A model whose fields match in any letter case, as in Go. It keeps unknown fields."""

    @validator(mode="before")
    @classmethod
    def _in_any_case(cls, data: Any) -> Any:
        return in_any_case(data, field_names(cls)) if isinstance(data, dict) else data


class Source(Foreign):
    """A whole object of another system, with its kind and metadata."""

    api_version: str
    kind: str
    metadata: Json = Field(default_factory=dict)
    status: Any = None

    def kept_metadata(self) -> Json:
        given = in_any_case(self.metadata, list(_METADATA))
        # Go takes empty text for a field that is not set, and templates leave such text behind.
        kept = {key: given[key] for key in _METADATA if given.get(key) not in (None, "")}
        for key in ("labels", "annotations"):
            if not isinstance(kept.get(key, {}), dict):
                raise FieldError(("metadata", key), "must be a mapping; write NAME: VALUE lines")
        if notes := kept.get("annotations"):
            kept["annotations"] = {key: text for key, text in notes.items() if key != _LAST_APPLIED}
        return kept

    def unknown_fields(self) -> Iterator[FieldError]:
        yield from unknown_fields(self, ())
        for key in in_any_case(self.metadata, list(_METADATA)):
            if key == "finalizers":
                why = "a job has none, and `paceline delete` waits until its replicas have ended"
                yield FieldError(("metadata", key), f"changes nothing: {why}")
            elif key not in (*_METADATA, *_FROM_A_SERVER):
                yield _unknown(("metadata", key), list(_METADATA))


def unknown_fields(value: object, at: Path) -> Iterator[FieldError]:
    if isinstance(value, BaseModel):
        fields = {field.alias or name: name for name, field in type(value).model_fields.items()}
        yield from (_unknown((*at, key), list(fields)) for key in value.model_extra or ())
        value = {alias: getattr(value, name) for alias, name in fields.items()}
    if isinstance(value, (dict, list)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from unknown_fields(inner, (*at, key))


def _unknown(path: Path, known: list[str]) -> FieldError:
    normalized = {name.lower(): name for name in known}
    close = get_close_matches(str(path[-1]).lower(), list(normalized), 1)
    hint = f"; did you mean {normalized[close[0]]}?" if close else ""
    return FieldError(path, f"unknown field, which changes nothing{hint}")


@dataclass
class Translation:
    """A native object that is being built. It remembers each field's origin, for errors."""

    metadata: Json
    warnings: list[FieldError] = field(default_factory=list)
    spec: Json = field(default_factory=dict)
    origins: dict[Path, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, **spec: str) -> "Translation":
        return cls(source.kept_metadata(), list(source.unknown_fields()), spec)

    def put(self, path: str, value: object, origin: Path | None = None) -> None:
        """Sets the field at the dotted `path` below `spec`. None leaves the field as it is."""
        if value is None:
            return
        *parents, last = keys = path.split(".")
        place = self.spec
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = value
        if origin:
            self.origins["spec", *keys] = origin

    def warn(self, at: Path, problem: str) -> None:
        self.warnings.append(FieldError(at, problem))

    def warn_ignored(self, model: BaseModel, at: Path, names: str, why: str) -> None:
        """Warns that each given field in `names` has no effect."""
        for name in filter(model.model_fields_set.__contains__, names.split()):
            self.warn(
                (*at, type(model).model_fields[name].alias or name), f"changes nothing: {why}"
            )

    def limit_retries(self, limit: int | None, origin: Path) -> None:
        """Lowers `backoffLimit` to `limit`, so that the smallest stated limit wins."""
        known = self.spec.get("runPolicy", {}).get("backoffLimit", -1)
        if limit is not None and (known < 0 or limit < known):
            self.put("runPolicy.backoffLimit", limit, origin)

    def add_to(self, bundle: Bundle, document: Document, kind: str = KIND) -> None:
        bundle.warn(document, self.warnings)
        manifest = {"apiVersion": API_VERSION, "kind": kind, "metadata": self.metadata}
        with located(ours := document.translated(manifest | {"spec": self.spec}, self.origins)):
            if kind == KIND:
                read_job(ours, bundle)
            else:
                read_queue_object(ours, bundle, document)
