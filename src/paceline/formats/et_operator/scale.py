"""Converts et-operator's ScaleOut and ScaleIn into a ScaleRequest, and its status back."""

from pydantic import Field

from paceline.api.manifest import API_VERSION, Count, Deadline
from paceline.api.model import Text, VariableName, load
from paceline.api.scaling import REQUEST_KIND, ObjectName, RequestStatus, Retries, ScaleRequest
from paceline.errors import FieldError
from paceline.formats.foreign import Foreign, Source
from paceline.json_types import Json

NATIVE_STATUS = "asScaleRequest"  # the field of their status that holds our own

_CONDITIONS = {"Succeeded": "ScaleSucceeded", "Failed": "ScaleFailed"}


class _Selector(Foreign):
    name: ObjectName


class _Variable(Foreign):
    name: VariableName
    value: Text = ""


class _ToAdd(Foreign):
    count: Count


class _ToDelete(Foreign):
    count: int = Field(default=0, ge=0, le=100_000)
    pod_names: list[Text] = Field(default_factory=list)


class _Spec(Foreign):
    selector: _Selector
    script: Text = ""
    env: list[_Variable] = Field(default_factory=list)
    timeout: Deadline = 60
    backoff_limit: Retries = 0


class _OutSpec(_Spec):
    to_add: _ToAdd


class _InSpec(_Spec):
    to_delete: _ToDelete


class ScaleOut(Source):
    spec: _OutSpec


class ScaleIn(Source):
    spec: _InSpec


KINDS: dict[str, type[ScaleOut | ScaleIn]] = {"ScaleOut": ScaleOut, "ScaleIn": ScaleIn}


def translate(source: ScaleOut | ScaleIn) -> tuple[ScaleRequest, list[FieldError]]:
    """Returns the ScaleRequest and warnings. Raises FieldError."""
    spec, warnings = source.spec, list(source.unknown_fields())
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
        "metadata": source.kept_metadata(),
        "spec": {
            "job": spec.selector.name,
            **change,
            # `script` is a file for sh, which need not be executable, and perhaps its arguments.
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
        NATIVE_STATUS: native,
    }
