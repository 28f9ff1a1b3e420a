"""et-operator's ScaleOut and ScaleIn, as spellings of a ScaleRequest."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, Field

from paceline.api.documents import Path
from paceline.api.manifest import API_VERSION, Count, Deadline
from paceline.api.model import Text, VariableName, load
from paceline.api.pod import View
from paceline.api.scaling import REQUEST_KIND, ObjectName, RequestStatus, Retries, ScaleRequest
from paceline.errors import FieldError

GROUP_VERSION = "kai.alibabacloud.com/v1alpha1"
OURS = "asScaleRequest"  # the field of their status that holds our own

Json = dict[str, Any]

_METADATA = ("name", "generateName", "namespace", "labels", "annotations")
_FROM_A_SERVER = (
    *("uid", "creationTimestamp", "deletionTimestamp", "resourceVersion", "generation"),
    *("managedFields", "ownerReferences", "selfLink"),
)
_CONDITIONS = {"Succeeded": "ScaleSucceeded", "Failed": "ScaleFailed"}


class _Selector(View):
    name: ObjectName


class _Variable(View):
    name: VariableName
    value: Text = ""


class _ToAdd(View):
    count: Count


class _ToDelete(View):
    count: int = Field(default=0, ge=0, le=100_000)
    pod_names: list[Text] = Field(default_factory=list)


class _Spec(View):
    selector: _Selector
    script: Text = ""
    env: list[_Variable] = Field(default_factory=list)
    timeout: Deadline = 60
    backoff_limit: Retries = 0


class _OutSpec(_Spec):
    to_add: _ToAdd


class _InSpec(_Spec):
    to_delete: _ToDelete


class _Scaler(View):
    api_version: str
    kind: str
    metadata: Json
    status: Any = None


class ScaleOut(_Scaler):
    spec: _OutSpec


class ScaleIn(_Scaler):
    spec: _InSpec


KINDS: dict[str, type[ScaleOut | ScaleIn]] = {"ScaleOut": ScaleOut, "ScaleIn": ScaleIn}


def translate(source: ScaleOut | ScaleIn) -> tuple[ScaleRequest, list[FieldError]]:
    """Raises FieldError, or returns warnings too."""
    spec, warnings = source.spec, list(_unread(source, ()))
    warnings += [
        _changes_nothing(("metadata", key), list(_METADATA))
        for key in source.metadata
        if key not in (*_METADATA, *_FROM_A_SERVER)
    ]
    change: Json
    if isinstance(spec, _OutSpec):
        change = {"add": spec.to_add.count}
    elif spec.to_delete.pod_names:
        change = {"removeNames": spec.to_delete.pod_names}
        if spec.to_delete.count:
            at = ("spec", "toDelete", "count")
            warnings.append(FieldError(at, "changes nothing, because podNames is given"))
    elif spec.to_delete.count:
        change = {"remove": spec.to_delete.count}
    else:
        raise FieldError(("spec", "toDelete"), "give a count of at least 1, or podNames")
    native = {
        "apiVersion": API_VERSION,
        "kind": REQUEST_KIND,
        "metadata": {key: source.metadata[key] for key in _METADATA if key in source.metadata},
        "spec": {
            "job": spec.selector.name,
            **change,
            # Theirs names a file for sh, which need not be executable, and perhaps its arguments.
            "script": f"sh {spec.script.strip()}" if spec.script.strip() else None,
            "env": {variable.name: variable.value for variable in spec.env},
            "timeoutSeconds": spec.timeout,
            "backoffLimit": spec.backoff_limit,
        },
    }
    return load(ScaleRequest, native), warnings


def status_for(kind: str, status: RequestStatus) -> Json:
    native, way = status.dump(), kind.removeprefix("Scale")
    reasons = {"Scaling": "ScalingStart"} | {end: f"Scaling{way}{end}" for end in _CONDITIONS}
    conditions = [
        each
        | {
            "type": _CONDITIONS.get(each["type"], each["type"]),
            "reason": reasons.get(each["type"], each["reason"]),
            "lastUpdateTime": each["lastTransitionTime"],
        }
        for each in native["conditions"]
    ]
    return {
        "phase": conditions[-1]["type"],
        "conditions": conditions,
        **{key: native[key] for key in ("message", "startTime", "completionTime") if key in native},
        **({"addPods": native["added"]} if way == "Out" else {"toDeletePods": native["removed"]}),
        OURS: native,
    }


def _unread(model: BaseModel, at: Path) -> Iterator[FieldError]:
    fields = {field.alias or name: name for name, field in type(model).model_fields.items()}
    for key in model.model_extra or ():
        yield _changes_nothing((*at, key), list(fields))
    for alias, name in fields.items():
        value = getattr(model, name)
        for path, inner in (
            [((alias, n), each) for n, each in enumerate(value)]
            if isinstance(value, list)
            else [((alias,), value)]
        ):
            if isinstance(inner, BaseModel):
                yield from _unread(inner, (*at, *path))


def _changes_nothing(path: Path, known: list[str]) -> FieldError:
    folded = {name.lower(): name for name in known}
    close = get_close_matches(str(path[-1]).lower(), list(folded), 1)
    hint = f"; did you mean {folded[close[0]]}?" if close else ""
    return FieldError(path, f"unknown field, which changes nothing{hint}")
