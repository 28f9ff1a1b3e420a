"""Reads a TrainJob."""

from paceline.api.documents import Document
from paceline.api.manifest import MOST_RETRIES, Metadata
from paceline.api.model import load
from paceline.formats import kueue
from paceline.formats.bundle import Bundle, located, validated
from paceline.formats.foreign import Translation
from paceline.formats.trainer import models, nodes, overlay, runtimes, steps


def read(document: Document, bundle: Bundle) -> None:
    source = validated(models.TrainJob, document)
    spec = source.spec
    kueue.check_manager(spec.managed_by, ("spec",))
    metadata = load(Metadata, source.kept_metadata(), ("metadata",))
    found = runtimes.find(bundle, spec.runtime_ref, metadata.namespace)
    if isinstance(found, str):
        bundle.warn(document, source.unknown_fields())
        if found:
            bundle.missing_runtimes.append(document.locate(("spec", "runtimeRef", "name"), found))
        return
    runtime_document, runtime = found
    joined = runtimes.TrainJobDocument(
        document.source, document.value, document.lines, document.origins, runtime_document
    )
    with located(joined):
        job = Translation.of(source, framework=runtime.framework)
        _set_run_policy(job, spec, runtime)
        _add_labels(job, spec, runtime)
        overlay.apply_to_runtime(job, spec, runtime)
        steps.claim_volumes(job, runtime, joined, bundle)
        nodes.add_roles(job, spec.trainer, runtime)
        job.add_to(bundle, joined)


def _set_run_policy(job: Translation, spec: models.Spec, runtime: runtimes.Runtime) -> None:
    job_set, batch = runtime.job_set, runtime.trainer.spec
    # Each restart of a JobSet gives its batch Jobs their whole budget again.
    tries = (batch.backoff_limit + 1) * (job_set.failure_policy.max_restarts + 1)
    deadlines = filter(None, [spec.active_deadline_seconds, batch.active_deadline_seconds])
    timeout = runtime.spec.pod_group_policy.coscheduling.schedule_timeout_seconds
    job.put("runPolicy", {"suspend": spec.suspend, "cleanPodPolicy": "None"}, ("spec",))
    job.put("runPolicy.backoffLimit", min(tries - 1, MOST_RETRIES))
    job.put("runPolicy.activeDeadlineSeconds", min(deadlines, default=None))
    job.put("runPolicy.startDeadlineSeconds", timeout or None)
    job.put("runPolicy.ttlSecondsAfterFinished", job_set.ttl_seconds_after_finished)
    for name in sorted(
        runtime.spec.pod_group_policy.model_fields_set & {"coscheduling", "volcano"}
    ):
        job.put("podGroup", name.title())
    job.warn_ignored(spec, ("spec",), "managed_by", "Paceline runs the job")
    kueue.apply_labels(job)


def _add_labels(job: Translation, spec: models.Spec, runtime: runtimes.Runtime) -> None:
    """Gives the job the labels and annotations of the JobSet that it replaces."""
    patches = [patch.training_runtime_spec.template.metadata for patch in spec.runtime_patches]
    for field in ("labels", "annotations"):
        merged: dict[str, str] = {}
        for each in (runtime.spec.template.metadata, spec, *patches):
            merged |= getattr(each, field)
        job.metadata[field] = merged | job.metadata.get(field, {})
