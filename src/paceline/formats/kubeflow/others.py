"""Reads PaddleJob, XGBoostJob and JAXJob."""

from paceline.api.documents import Document
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle
from paceline.formats.foreign import Source
from paceline.formats.kubeflow import common, elastic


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
    source = PaddleJob.model_validate(document.value)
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
    source = XGBoostJob.model_validate(document.value)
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
    source = JAXJob.model_validate(document.value)
    job, specs = common.begin(source, source.spec, "jax"), source.spec.jax_replica_specs
    roles = common.roles(job, "jaxReplicaSpecs", specs, {"Worker": "worker"}, "jaxjob-controller")
    roles["Worker"].choose_main_container("jax")
    roles["Worker"].restart(roles["Worker"].source.restart_policy or "Never")
    common.end(job, source.spec, document, bundle)
