"""The schema of a job's status. It describes the fields, and constrains very little.

A newer operator may run before the CRD is upgraded, and all that it stores must be kept. So there
are no enums or required fields, and every object keeps unknown fields.
"""

from paceline.api.status import Phase, Status
from paceline.installation.crds.schema import OPEN, flat_schema
from paceline.json_types import Json

_ON_A_CLUSTER = {
    "observedGeneration": {"type": "integer"},
    "selector": {"type": "string"},
    "workers": {"type": "integer"},
}
_DESCRIPTIONS = {
    "": "What the job is doing. Only the operator writes it.",
    "phase": f"One of {', '.join(Phase)}. The last two are final.",
    "reason": "Why the job is in this phase, in one word.",
    "message": "Why the job is in this phase, in a sentence.",
    "conditions": "For `kubectl wait --for=condition=TYPE`.",
    "conditions.type": "What the condition is about, such as Running, Succeeded or Failed.",
    "conditions.status": "True or False.",
    "conditions.reason": "Why, in one word.",
    "conditions.message": "Why, in a sentence.",
    "conditions.lastTransitionTime": "When its status last changed.",
    "round": "How many times the group of ranks has been started.",
    "startTime": "When the job started. activeDeadlineSeconds counts from here.",
    "completionTime": "When the job ended.",
    "exitCode": "Once the job has ended: 0, the exit code of the culprit, or 1.",
    "counts": "Incidents so far, by kind.",
    "counts.failures": "Incidents that the job caused. They count against backoffLimit.",
    "counts.disruptions": "Evictions, lost nodes, suspensions and restarts on request.",
    "counts.resizes": "Changes of size.",
    "roles": "Numbers for each role.",
    "roles.desired": "Replicas that the role should have.",
    "roles.active": "Replicas whose ranks are running.",
    "roles.succeeded": "Replicas that have succeeded in the latest round.",
    "roles.failed": "Failures blamed on this role, over all rounds.",
    "roles.spares": "The role's spares. The other numbers do not include them.",
    "roles.spares.desired": "Spares that the role should have.",
    "roles.spares.ready": "Spares that can take a lost replica's place.",
    "roles.spares.hot": "Ready spares that have also run the script's set-up.",
    "roles.spares.indexes": "The indexes of the replicas that are spares now, such as 1,4-5.",
    "replicas": "Replicas that exist, whatever they are doing.",
    "incident": "The latest incident that ended a round or a replica.",
    "incident.kind": "failure, disruption or resize.",
    "incident.reason": "What happened, in one word.",
    "incident.message": "What happened, in a sentence.",
    "incident.round": "The round in which it happened.",
    "incident.time": "When it happened.",
    "incident.role": "The culprit's role.",
    "incident.index": "The culprit's index in its role.",
    "incident.rank": "The culprit's rank.",
    "incident.exitCode": "The culprit's exit code.",
    "incident.cause": "The kind of root cause, such as Exception, OutOfMemory or Hang.",
    "incident.signature": "Equal for errors that differ only in addresses, ids, times and numbers.",
    "incident.retry": "Whether another try can help, if one of monitor.rules says so.",
    "progress": "How far the training is, in the latest round that has had steps.",
    "progress.round": "That round.",
    "progress.step": "The latest step, counted over all epochs.",
    "progress.time": "When it was made.",
    "progress.total": "The step at which the training ends, if that is known.",
    "progress.rate": "Recent steps per second.",
    "progress.replicas": "The number of replicas at that rate.",
    "progress.metrics": "The latest values, such as loss.",
    "progress.stragglers": "Ranks that are steadily slower than their peers.",
    "progress.stragglers.message": "Which rank, and by how much, in a sentence.",
    "progress.stragglers.role": "Its role.",
    "progress.stragglers.index": "Its index in that role.",
    "progress.stragglers.rank": "Its rank.",
    "progress.stragglers.slowdown": "How many times as long as its peers it takes.",
    "progress.firstStep": "The first step that was seen in the round.",
    "progress.firstTime": "When that was made.",
    "progress.epoch": "The epoch, from 1.",
    "progress.epochs": "How many there will be.",
    "progress.epochSteps": "The steps in each, where the output counts within epochs.",
    "progress.stride": "The steps between two reports.",
    "progress.resumedStep": "The step from which the script says that it has resumed.",
    "progress.earlierStep": "The furthest step of the rounds before.",
    "progress.startedOver": "The latest round that trained from the start instead of resuming.",
    "progress.startedOver.round": "That round.",
    "progress.startedOver.time": "When it made its first step.",
    "progress.startedOver.step": "Its first step.",
    "progress.startedOver.previousStep": "The last step of the round before.",
    "progress.startedOver.message": "The same, in a sentence.",
    "progress.notFinite": "Set while a loss or a part of the state is NaN or infinite.",
    "progress.notFinite.step": "The step at which that was first seen.",
    "progress.notFinite.message": "What it is, in a sentence.",
    "defaultBackoffLimit": "The failures that are retried if the spec sets no limit. "
    "Absent means none.",
    "sizeFallback": "Set while the job avoids a size at which its script cannot start.",
    "sizeFallback.message": "Which size, and why, in a sentence.",
    "shards": "The job's shard queues, by name.",
    "shards.currentPass": "The pass that it is in, from 1.",
    "shards.passes": "How many passes it makes.",
    "shards.total": "The shards of one pass.",
    "shards.done": "The shards that are done in this pass.",
    "shards.finished": "Whether the last pass is over.",
    "shards.discarded": "Shards that were left out of a pass for failing too often.",
    "shards.lastDiscarded": "The latest discarded shard, and why.",
    "avoidedNodes": "Nodes that new pods avoid, because the job kept failing there.",
    "observedGeneration": "The metadata.generation that this status reflects.",
    "selector": "Selects the pods of the worker role, for the scale subresource.",
    "workers": "Replicas of the worker role, for the scale subresource.",
}


def status_schema() -> Json:
    status = flat_schema(Status, "serialization")
    return _field(status | {"properties": status["properties"] | _ON_A_CLUSTER}, "")


def _field(node: Json, path: str) -> Json:
    if path not in _DESCRIPTIONS:
        return {
            "description": "Internal state of the operator. Not a public interface.",
            OPEN: True,
        }
    return {"description": _DESCRIPTIONS[path], **_shape(node, path)}


def _shape(node: Json, path: str) -> Json:
    schema = {"type": node["type"]}
    for key in ("items", "additionalProperties"):
        if key in node:
            schema[key] = _shape(node[key], path)
    if "properties" in node:
        schema[OPEN] = True
        schema["properties"] = {
            name: _field(field, f"{path}.{name}".lstrip("."))
            for name, field in node["properties"].items()
        }
    return schema
