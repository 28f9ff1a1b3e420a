"""Provides the base models and the job builder for readers of other systems' files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, Field, create_model
from pydantic import model_validator as validator

from paceline.api.documents import Document, Path
from paceline.api.manifest import API_VERSION, KIND
from paceline.api.model import M, field_names
from paceline.api.pod import View
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, Reader, located, read_job, read_queue_object, validated
from paceline.json_types import Json

T = TypeVar("T")

JOB, INDEX = "$(PACELINE_JOB)", "$(PACELINE_INDEX)"
EMPTY: Sequence[object] = (False, "", [], {})  # what a program writes for a field that is not set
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


@dataclass(frozen=True, eq=False)
class Ignored:
    """Annotates a field that has no effect. A value draws a warning, unless it is in `unless`."""

    why: str
    unless: Sequence[object] = ()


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

    def warnings(self) -> Iterator[FieldError]:
        yield from field_warnings(self, ())
        for key in in_any_case(self.metadata, list(_METADATA)):
            if key == "finalizers":
                why = "a job has none, and `paceline delete` waits until its replicas have ended"
                yield FieldError(("metadata", key), f"changes nothing: {why}")
            elif key not in (*_METADATA, *_FROM_A_SERVER):
                yield _unknown(("metadata", key), list(_METADATA))


def field_warnings(value: object, at: Path) -> Iterator[FieldError]:
    """Yields a warning for each unknown field and each ignored field, at any depth."""
    if isinstance(value, BaseModel):
        model = type(value)
        yield from (_unknown((*at, key), field_names(model)) for key in value.model_extra or ())
        for name, info in model.model_fields.items():
            inner, here = getattr(value, name), (*at, info.alias or name)
            for mark in info.metadata if name in value.model_fields_set else ():
                if isinstance(mark, Ignored) and inner not in mark.unless:
                    yield FieldError(here, f"changes nothing: {mark.why}")
            yield from field_warnings(inner, here)
    elif isinstance(value, (dict, list)):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from field_warnings(inner, (*at, key))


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
    source_version: str = ""  # the `apiVersion` and the `kind` of the object that is converted
    source_kind: str = ""

    @classmethod
    def of(cls, source: Source, **spec: str) -> "Translation":
        metadata, warnings = source.kept_metadata(), list(source.warnings())
        return cls(metadata, warnings, spec, {}, source.api_version, source.kind)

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
        """Warns about each given field in `names`, where that depends on other fields."""
        for name in filter(model.model_fields_set.__contains__, names.split()):
            alias = type(model).model_fields[name].alias or name
            self.warn((*at, alias), f"changes nothing: {why}")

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


def converts(
    spec: type[M], to: str = KIND, **fields: str
) -> Callable[[Callable[[Translation, M], None]], Reader]:
    """Makes a reader from a function that converts a `spec` into a native object of the kind `to`.

    The native spec begins with `fields`. An object may omit a spec that has no required field.
    """
    is_required = any(each.is_required() for each in spec.model_fields.values())
    default = ... if is_required else Field(default_factory=spec)
    name, module = f"{spec.__name__}Object", spec.__module__
    model = create_model(name, __base__=Source, __module__=module, spec=(spec, default))

    def reader(convert: Callable[[Translation, M], None]) -> Reader:
        def read(document: Document, bundle: Bundle) -> None:
            source: Any = validated(model, document)
            convert(native := Translation.of(source, **fields), source.spec)
            native.add_to(bundle, document, to)

        return read

    return reader
