"""The PacelineJob CustomResourceDefinition, made from the models."""

from paceline.api.manifest import Job
from paceline.installation.crds.job_rules import job_rules, role_rules, spec_rules
from paceline.installation.crds.job_status import status_schema
from paceline.installation.crds.schema import AGE, RULES, definition_of, flatten, structural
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


def crd() -> Json:
    scale = {
        "specReplicasPath": ".spec.scale.worker",
        "statusReplicasPath": ".status.workers",
        "labelSelectorPath": ".status.selector",
    }
    return definition_of(JOBS, _job_schema(), _COLUMNS, short_names=["pj"], scale=scale)


def _job_schema() -> Json:
    source = Job.model_json_schema()
    job = flatten(source, source["$defs"])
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
        RULES: job_rules(job),
    }


def _spec_schema(spec: Json) -> Json:
    schema = structural(spec)
    roles = schema["properties"]["roles"]
    schema[RULES] = spec_rules(spec)
    roles["additionalProperties"][RULES] = role_rules(
        spec["properties"]["roles"]["additionalProperties"]
    )
    schema["properties"]["scale"] = {
        "type": "object",
        "description": "The size last asked for, by role. `kubectl scale` sets worker, and "
        "`paceline scale` any role. An entry lasts until the role's replicas next changes. "
        "Leave it out of manifests.",
        "maxProperties": roles["maxProperties"],
        "additionalProperties": {"type": "integer"},
    }
    return schema
