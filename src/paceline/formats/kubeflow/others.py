"""Reads PaddleJob, XGBoostJob, JAXJob and TFJob."""

from typing import Literal

from paceline.api.documents import Document
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, validated
from paceline.formats.foreign import Source
from paceline.formats.kubeflow import common, elastic
from paceline.formats.replicas import UNLIMITED

_TF_ROLES = {name: name.lower() for name in ("Chief", "Master", "PS", "Worker", "Evaluator")}


class _PaddleSpec(common.Spec):
    paddle_replica_specs: common.Replicas
    elastic_policy: elastic.Policy | None = None


class _XGBoostSpec(common.Spec):
    xgb_replica_specs: common.Replicas


class _JAXSpec(common.Spec):
    jax_replica_specs: common.Replicas


class PaddleJob(Source):
    spec: _PaddleSpec


class XGBoostJob(Source):
    spec: _XGBoostSpec


class JAXJob(Source):
    spec: _JAXSpec


def read_paddle(document: Document, bundle: Bundle) -> None:
    source = validated(PaddleJob, document)
    specs, policy = source.spec.paddle_replica_specs, source.spec.elastic_policy
    job, names = common.begin(source, source.spec, "paddle"), {"Master": "ps", "Worker": "worker"}
    roles = common.roles(job, "paddleReplicaSpecs", specs, names, "paddlejob-controller")
    for role in roles.values():
        role.choose_main_container("paddle")
        elastic.restart(role, "OnFailure", retried=bool(policy and policy.max_restarts))
    if master := roles.get("Master"):
        common.mark_master(master)
    if policy:
        elastic.apply(job, policy, roles.get("Worker"))
    common.end(job, source.spec, document, bundle)


def read_xgboost(document: Document, bundle: Bundle) -> None:
    source = validated(XGBoostJob, document)
    specs, names = source.spec.xgb_replica_specs, {"Master": "master", "Worker": "worker"}
    job = common.begin(source, source.spec, "xgboost")
    roles = common.roles(job, "xgbReplicaSpecs", specs, names, "xgboostjob-controller")
    if "Master" not in roles:
        raise FieldError(("spec", "xgbReplicaSpecs"), "needs the role Master; add it")
    roles["Master"].require_one_replica()
    common.mark_master(roles["Master"])
    for role in roles.values():
        role.choose_main_container("xgboost")
        role.restart(role.source.restart_policy or "Never")
    job.put("successPolicy", "Leader")
    common.end(job, source.spec, document, bundle)


def read_jax(document: Document, bundle: Bundle) -> None:
    source = validated(JAXJob, document)
    job, specs = common.begin(source, source.spec, "jax"), source.spec.jax_replica_specs
    roles = common.roles(job, "jaxReplicaSpecs", specs, {"Worker": "worker"}, "jaxjob-controller")
    roles["Worker"].choose_main_container("jax")
    roles["Worker"].restart(roles["Worker"].source.restart_policy or "Never")
    common.end(job, source.spec, document, bundle)


class _TFSpec(common.Spec):
    tf_replica_specs: common.Replicas
    success_policy: Literal["", "AllWorkers"] = ""
    enable_dynamic_worker: bool = False


class TFJob(Source):
    spec: _TFSpec


def read_tensorflow(document: Document, bundle: Bundle) -> None:
    source = validated(TFJob, document)
    spec = source.spec
    job = common.begin(source, spec, "tensorflow")
    roles = common.roles(
        job, "tfReplicaSpecs", spec.tf_replica_specs, _TF_ROLES, "tfjob-controller"
    )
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
