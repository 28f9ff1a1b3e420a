"""Reads a TFJob."""

from typing import Literal

from paceline.api.documents import Document
from paceline.formats.bundle import Bundle
from paceline.formats.foreign import Source
from paceline.formats.kubeflow import common
from paceline.formats.replicas import UNLIMITED

_ROLES = {name: name.lower() for name in ("Chief", "Master", "PS", "Worker", "Evaluator")}


class _Spec(common.Spec):
    tf_replica_specs: common.Replicas
    success_policy: Literal["", "AllWorkers"] = ""
    enable_dynamic_worker: bool = False


class TFJob(Source):
    spec: _Spec


def read(document: Document, bundle: Bundle) -> None:
    source = TFJob.model_validate(document.value)
    spec = source.spec
    job = common.begin(source, spec, "tensorflow")
    roles = common.roles(job, "tfReplicaSpecs", spec.tf_replica_specs, _ROLES, "tfjob-controller")
    for role in roles.values():
        role.choose_main_container("tensorflow")
        role.restart(role.source.restart_policy or "Never")
        role.put("port", role.port_named("tfjob-port"), (*role.at, "template"))
    chief, worker = roles.get("Chief") or roles.get("Master"), roles.get("Worker")
    if leader := chief or worker:
        common.mark_master(leader)
    if spec.success_policy and chief:
        job.warn_ignored(spec, ("spec",), "success_policy", f"the exit of the {chief.name} decides")
    elif spec.success_policy:
        job.put("successPolicy", "AllWorkers", ("spec", "successPolicy"))
    if spec.enable_dynamic_worker and worker:
        job.put("tensorflow.dynamicWorkers", True, at := ("spec", "enableDynamicWorker"))
        worker.resize_within(1, UNLIMITED, at)
    elif spec.enable_dynamic_worker:
        job.warn_ignored(spec, ("spec",), "enable_dynamic_worker", "the job has no Worker")
    common.end(job, spec, document, bundle)
