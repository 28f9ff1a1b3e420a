"""Reads a TrainJob, and applies it to its runtime."""

from paceline.api.documents import Document, Path
from paceline.api.manifest import MOST_RETRIES, Metadata
from paceline.api.model import load
from paceline.api.pod import PodTemplate, Requirements
from paceline.errors import FieldError
from paceline.formats import kueue
from paceline.formats.bundle import Bundle, located, validated
from paceline.formats.foreign import Translation, field_warnings
from paceline.formats.trainer import models, nodes, runtimes
from paceline.formats.trainer.runtimes import TRAINER, Runtime, Step, warn_about_labels
from paceline.json_types import Json

_RESOURCES: Path = (*TRAINER, "resourcesPerNode")
_NOT_PATCHABLE = "a patch changes only labels, annotations and pod templates"


def read(document: Document, bundle: Bundle) -> None:
    source = validated(models.TrainJob, document)
    spec = source.spec
    kueue.check_manager(spec.managed_by, ("spec",))
    metadata = load(Metadata, source.kept_metadata(), ("metadata",))
    found = runtimes.find(bundle, spec.runtime_ref, metadata.namespace)
    if isinstance(found, str):
        bundle.warn(document, source.warnings())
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
        _apply_to_runtime(job, spec, runtime)
        nodes.claim_volumes(job, runtime, joined, bundle)
        nodes.add_roles(job, spec.trainer, runtime)
        job.add_to(bundle, joined)


def _set_run_policy(job: Translation, spec: models.Spec, runtime: Runtime) -> None:
    job_set, batch = runtime.job_set, runtime.trainer.spec
    # Each restart of a JobSet gives its batch Jobs their whole budget again.
    tries = (batch.backoff_limit + 1) * (job_set.failure_policy.max_restarts + 1)
    deadlines = filter(None, [spec.active_deadline_seconds, batch.active_deadline_seconds])
    pod_group = runtime.spec.pod_group_policy
    job.put("runPolicy", {"suspend": spec.suspend, "cleanPodPolicy": "None"}, ("spec",))
    job.put("runPolicy.backoffLimit", min(tries - 1, MOST_RETRIES))
    job.put("runPolicy.activeDeadlineSeconds", min(deadlines, default=None))
    timeout = pod_group.coscheduling.schedule_timeout_seconds
    job.put("runPolicy.startDeadlineSeconds", timeout or None)
    job.put("runPolicy.ttlSecondsAfterFinished", job_set.ttl_seconds_after_finished)
    for name in sorted(pod_group.model_fields_set & {"coscheduling", "volcano"}):
        job.put("podGroup", name.title())
    kueue.apply_labels(job)


def _add_labels(job: Translation, spec: models.Spec, runtime: Runtime) -> None:
    """Gives the job the labels and annotations of the JobSet that it replaces."""
    patches = [patch.training_runtime_spec.template.metadata for patch in spec.runtime_patches]
    for field in ("labels", "annotations"):
        merged: dict[str, str] = {}
        for each in (runtime.spec.template.metadata, spec, *patches):
            merged |= getattr(each, field)
        job.metadata[field] = merged | job.metadata.get(field, {})


def _apply_to_runtime(job: Translation, spec: models.Spec, runtime: Runtime) -> None:
    """Applies the patches, the trainer and the initializers to the runtime's pod templates."""
    _apply_overrides(spec, runtime)
    for position, patch in enumerate(spec.runtime_patches):
        at = ("spec", "runtimePatches", position, "trainingRuntimeSpec", "template", "spec")
        for n, each in enumerate(patch.training_runtime_spec.template.spec.replicated_jobs):
            _apply_patch(job, each, (*at, "replicatedJobs", n), runtime)
    _apply_trainer(job, spec.trainer, runtime)
    for name in ("dataset", "model"):
        if asset := getattr(spec.initializer, name):
            _apply_asset(job, asset, name, runtime)


def _step(runtime: Runtime, name: str, at: Path) -> Step:
    if name not in runtime.steps:
        problem = f"the runtime has no job {name}; it has {', '.join(runtime.steps)}"
        raise FieldError((*at, "name"), problem)
    return runtime.steps[name]


def _apply_patch(job: Translation, patch: models.ReplicatedJob, at: Path, runtime: Runtime) -> None:
    spec, spec_at = patch.template.spec, (*at, "template", "spec")
    _step(runtime, patch.name, at).pod.patch(spec.template, (*spec_at, "template"))
    warn_about_labels(job, patch, at)
    job.warn_ignored(patch, at, "replicas depends_on", _NOT_PATCHABLE)
    names = "parallelism completions backoff_limit active_deadline_seconds"
    job.warn_ignored(spec, spec_at, names, _NOT_PATCHABLE)


def _apply_overrides(spec: models.Spec, runtime: Runtime) -> None:
    """Applies the overrides, as Trainer 2.0 and 2.1 spell them."""
    for position, written in enumerate(spec.pod_spec_overrides):
        older = load(models.Override, written, at := ("spec", "podSpecOverrides", position))
        fields = older.model_extra or {}
        try:
            load(PodTemplate, {"spec": fields})
        except FieldError as error:
            raise FieldError((*at, *error.path[1:]), error.problem) from None
        for n, target in enumerate(older.target_jobs):
            _step(runtime, target.name, (*at, "targetJobs", n)).pod.merge(("spec",), fields, at)
    for position, newer in enumerate(spec.pod_template_overrides):
        at, template = ("spec", "podTemplateOverrides", position), {"spec": newer.spec}
        template |= {"metadata": newer.metadata} if newer.metadata else {}
        for n, target in enumerate(newer.target_jobs):
            _step(runtime, target.name, (*at, "targetJobs", n)).pod.patch(template, at)


def _apply_trainer(job: Translation, trainer: models.Trainer, runtime: Runtime) -> None:
    runtime.trainer.pod.patch_main({"command": trainer.command, "args": trainer.args}, TRAINER)
    asked = load(Requirements, trainer.resources_per_node, _RESOURCES)
    unknown = field_warnings(asked, _RESOURCES)
    job.warnings += [each for each in unknown if each.path[-1] != "claims"]
    mpi = runtime.policy.mpi
    for step in runtime.running:
        step.pod.patch_main({"image": trainer.image or None, "env": trainer.env}, TRAINER)
        only_launches = mpi and runtime.hosts and not mpi.run_launcher_as_node
        if trainer.resources_per_node and not (only_launches and step is runtime.trainer):
            step.pod.put((*step.pod.main_at, "resources"), trainer.resources_per_node, _RESOURCES)
    main = runtime.trainer.pod.main
    if trainer.command == ["tune", "run"] and not any(w.startswith("--config") for w in main.args):
        problem = "torchtune's recipe is not chosen for you; add it, and --config with its config"
        raise FieldError((*TRAINER, "command"), problem)


def _apply_asset(job: Translation, asset: models.Asset, name: str, runtime: Runtime) -> None:
    at, label = ("spec", "initializer", name), f"{name}-initializer"
    pods = [step.pod for step in runtime.before if step.source.step == label]
    if not pods:
        job.warn(at, f"changes nothing: the runtime has no job with {models.STEP_LABEL}: {label}")
    for pod in pods:
        if asset.storage_uri:
            variable = {"name": "STORAGE_URI", "value": asset.storage_uri}
            pod.merge_item((*pod.main_at, "env"), variable, (*at, "storageUri"))
        pod.patch_main({"env": asset.env}, at)
        if asset.secret_ref:
            source: Json = {"secretRef": {"name": asset.secret_ref.name}}
            pod.insert((*pod.main_at, "envFrom"), source, (*at, "secretRef"))
