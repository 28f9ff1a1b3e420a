"""The PacelineJob CustomResourceDefinition, made from the models.

Its CEL rules repeat what the models check across fields and across edits. They are made from flat
schemas. The cluster tests check that the rules and the models agree.
"""

import json

from paceline.api.manifest import FROZEN_IN_SPEC, SIZES, Job
from paceline.installation.crds.job_status import status_schema
from paceline.installation.crds.schema import (
    AGE,
    RULES,
    cel_format,
    definition_of,
    flat_schema,
    not_allowed,
    refuse_any,
    structural,
)
from paceline.json_types import Json
from paceline.kube.resources import JOBS

# The name, type and path of each column, and whether only `-o wide` shows it.
_COLUMNS = [
    ("Phase", "string", ".status.phase", False),
    ("Replicas", "integer", ".status.replicas", False),
    ("Round", "integer", ".status.round", False),
    ("Failures", "integer", ".status.counts.failures", False),
    ("Disruptions", "integer", ".status.counts.disruptions", True),
    ("Resizes", "integer", ".status.counts.resizes", True),
    ("Framework", "string", ".spec.framework", True),
    AGE,
    ("Message", "string", ".status.message", False),
]
_FROZEN = "cannot change on a job that exists; `paceline apply --replace` starts the job again"


def crd() -> Json:
    scale = {
        "specReplicasPath": ".spec.scale.worker",
        "statusReplicasPath": ".status.workers",
        "labelSelectorPath": ".status.selector",
    }
    return definition_of(JOBS, _job_schema(), _COLUMNS, short_names=["pj"], scale=scale)


def _job_schema() -> Json:
    job = flat_schema(Job)
    name = job["properties"]["metadata"]["properties"]["name"]
    valid_name = {
        "rule": f"self.metadata.name.matches({json.dumps(name['pattern'])})",
        "messageExpression": not_allowed("self.metadata.name", name),
        "fieldPath": ".metadata.name",
    }
    return {
        "type": "object",
        "description": "A distributed training job that Paceline keeps training while workers "
        "die, join and leave.",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            # The name is listed so that a rule can point at it.
            "metadata": {"type": "object", "properties": {"name": {"type": "string"}}},
            "spec": _spec_schema(job["properties"]["spec"]),
            "status": status_schema(),
        },
        RULES: [valid_name],
    }


def _spec_schema(spec: Json) -> Json:
    schema = structural(spec)
    roles, role = schema["properties"]["roles"], spec["properties"]["roles"]["additionalProperties"]
    schema[RULES] = [*_frozen_spec_rules(spec), *_scale_rules(role)]
    roles["additionalProperties"][RULES] = _role_rules(role)
    schema["properties"]["scale"] = {
        "type": "object",
        "description": "The size last asked for, by role. `kubectl scale` sets worker, and "
        "`paceline scale` any role. An entry lasts until the role's replicas next changes. "
        "Leave it out of manifests.",
        "maxProperties": roles["maxProperties"],
        "additionalProperties": {"type": "integer"},
    }
    return schema


def _frozen_spec_rules(spec: Json) -> list[Json]:
    same_roles = {
        "rule": "size(self.roles) == size(oldSelf.roles) && self.roles.all(r, r in oldSelf.roles)",
        "message": f"the set of roles {_FROZEN}",
        "fieldPath": ".roles",
        "reason": "FieldValueForbidden",
    }
    return [*(_frozen(spec, name) for name in FROZEN_IN_SPEC), same_roles]


def _role_rules(role: Json) -> list[Json]:
    replicas, least, most = _sizes("self", role)
    in_range = [
        {
            "rule": rule,
            "messageExpression": cel_format(
                f"replicas is %d, outside %d to %d; {fix}", replicas, least, most
            ),
            "fieldPath": path,
        }
        for path, rule, fix in [
            (".minReplicas", f"{least} <= {replicas}", "lower it or raise replicas"),
            (".maxReplicas", f"{replicas} <= {most}", "raise it or lower replicas"),
        ]
    ]
    frozen = [_frozen(role, name) for name in role["properties"] if name not in SIZES]
    return in_range + frozen


def _sizes(of: str, role: Json) -> tuple[str, str, str]:
    replicas = f"{of}.?replicas.orValue({role['properties']['replicas']['default']})"
    return (
        replicas,
        f"{of}.?minReplicas.orValue({replicas})",
        f"{of}.?maxReplicas.orValue({replicas})",
    )


def _frozen(parent: Json, name: str) -> Json:
    field = parent["properties"][name]
    # pydantic states no default where a factory makes it, and ours make empty collections.
    default = field.get("default", [] if field.get("type") == "array" else {})
    # dyn() reaches fields that have no CEL type. The list gives the comparison a known cost, which
    # is why commands and environment variables need no limit on their length.
    new, old = (
        f"[dyn({side}).?{name}.orValue({json.dumps(default)})]" for side in ("self", "oldSelf")
    )
    return {
        "rule": f"{new} == {old}",
        "message": _FROZEN,
        "fieldPath": f".{name}",
        "reason": "FieldValueForbidden",
    }


def _scale_rules(role: Json) -> list[Json]:
    """Checks only the entries that change, so that an outdated entry blocks no edit."""
    replicas, least, most = _sizes("self.roles[name]", role)
    size, automatic = "self.scale[name]", "self.?autoscale.orValue(false)"
    changed = f"!(has(oldSelf.scale) && name in oldSelf.scale && oldSelf.scale[name] == {size})"
    refusals = [
        (
            "!(name in self.roles)",
            cel_format("the job has no role %s; use `paceline scale --role`", "name"),
        ),
        (
            f"name in self.roles && {automatic} && {size} != {replicas}",
            json.dumps("the job has autoscale: true, so the scheduler picks its size"),
        ),
        (
            f"name in self.roles && !{automatic} && ({size} < {least} || {size} > {most})",
            cel_format(
                "%d is out of range: the role %s can have %d to %d replicas "
                "(see minReplicas and maxReplicas)",
                *(size, "name", least, most),
            ),
        ),
    ]
    rules = [refuse_any("self.scale", f"{changed} && {wrong}", why) for wrong, why in refusals]
    return [
        rule | {"rule": f"!has(self.scale) || {rule['rule']}", "fieldPath": ".scale"}
        for rule in rules
    ]
