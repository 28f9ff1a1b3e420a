"""Reads a runtime, and finds the runtime that a TrainJob names."""

from dataclasses import dataclass
from difflib import get_close_matches

from paceline.api.documents import Document, Path
from paceline.api.model import load
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, located, validated
from paceline.formats.foreign import Translation
from paceline.formats.trainer import models
from paceline.formats.trainer.pods import Pod
from paceline.json_types import Json

INITIALIZERS = ("dataset-initializer", "model-initializer")
IN_RUNTIME = "(runtime)"  # begins a path that is not the TrainJob's
TRAINER: Path = ("spec", "trainer")
ML_POLICY: Path = (IN_RUNTIME, "spec", "mlPolicy")
JOB_SET: Path = (IN_RUNTIME, "spec", "template", "spec")
_FRAMEWORKS = {"torch": "pytorch", "mpi": "mpi", "jax": "jax", "xgboost": "xgboost"}
# The nodes need no sshd, so any image with MPI works.
_MPI = {"mpi": {"runLauncherAsNode": True}}
# The ClusterTrainingRuntimes that come with Trainer: each mlPolicy, and any default image.
_BUILT_IN: dict[str, tuple[Json, str | None]] = {
    "torch-distributed": ({"torch": {}}, "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"),
    "jax-distributed": ({"jax": {}}, None),
    "xgboost-distributed": ({"xgboost": {}}, None),
    "deepspeed-distributed": (_MPI, None),
    "mlx-distributed": (_MPI, None),
}


@dataclass(frozen=True)
class TrainJobDocument(Document):
    """A TrainJob whose errors may be in its runtime. A built-in runtime has no document."""

    runtime: Document | None = None

    def locate(self, path: Path, problem: str) -> str:
        path = self.written(path)
        if path[:1] == (IN_RUNTIME,):
            if self.runtime:
                return self.runtime.locate(path[1:], problem)
            path = ("spec", "runtimeRef")
        return Document(self.source, self.value, self.lines).locate(path, problem)


class Step:
    """One of a runtime's replicated jobs."""

    def __init__(self, source: models.ReplicatedJob, at: Path) -> None:
        self.source, self.name, self.at = source, source.name, at
        self.spec, self.spec_at = source.template.spec, (*at, "template", "spec")
        main = source.step if source.step in INITIALIZERS else "node"
        self.pod = Pod(self.spec.template, (*self.spec_at, "template"), main)


class Runtime:
    """A runtime that Paceline can run. All paths begin with IN_RUNTIME."""

    def __init__(self, source: models.TrainingRuntime) -> None:
        self.spec, self.policy = source.spec, source.spec.ml_policy
        self.job_set = source.spec.template.spec
        self.framework = self._framework()
        self.steps: dict[str, Step] = {}
        for position, job in enumerate(self.job_set.replicated_jobs):
            self._add(Step(job, (*JOB_SET, "replicatedJobs", position)))
        self.trainer = self._trainer()  # it runs the command
        self.hosts = self.steps.get("node") if self.policy.mpi else None
        self.before = self._before()

    @property
    def running(self) -> list[Step]:
        return [self.trainer, *filter(None, [self.hosts])]

    def _framework(self) -> str:
        if self.policy.flux is not None:
            problem = "Flux is not supported; use mpi, and start the program with mpirun"
            raise FieldError((*ML_POLICY, "flux"), problem)
        given = [name for name in _FRAMEWORKS if getattr(self.policy, name)]
        if len(given) > 1:
            problem = f"cannot be combined with {given[0]}; remove one"
            raise FieldError((*ML_POLICY, given[1]), problem)
        return _FRAMEWORKS[given[0]] if given else "generic"

    def _add(self, step: Step) -> None:
        if step.name in self.steps:
            raise FieldError((*step.at, "name"), "also the name of an earlier job; rename one")
        if step.source.replicas != 1:
            problem = f"must be 1, not {step.source.replicas}; numNodes sets the size"
            raise FieldError((*step.at, "replicas"), problem)
        for position, needed in enumerate(step.source.depends_on):
            if needed.name not in self.steps:
                problem = f"no earlier job is called {needed.name}"
                raise FieldError((*step.at, "dependsOn", position, "name"), problem)
        self.steps[step.name] = step

    def _trainer(self) -> Step:
        labelled = [step for step in self.steps.values() if step.source.step == "trainer"]
        name = "launcher" if self.policy.mpi else labelled[0].name if labelled else "node"
        if name not in self.steps:
            label = "" if self.policy.mpi else f", or labelled {models.STEP_LABEL}: trainer"
            raise FieldError((*JOB_SET, "replicatedJobs"), f"needs a job called {name}{label}")
        return self.steps[name]

    def _before(self) -> list[Step]:
        """Returns the other steps in order. All must have ended when the training starts."""
        awaited: set[str] = set()
        others = []
        for step in reversed(self.steps.values()):
            if step not in self.running:
                follows = any(self.steps[d.name] in self.running for d in step.source.depends_on)
                if follows or not (step.name in awaited or step.source.step in INITIALIZERS):
                    problem = (
                        f"{step.name} would run during or after {self.trainer.name}, which is not "
                        "supported; make it a job of its own, or have the trainer depend on it "
                        "with status: Complete"
                    )
                    raise FieldError(step.at, problem)
                _check_single(step)
                others.append(step)
            awaited |= {each.name for each in step.source.depends_on if each.status == "Complete"}
        return others[::-1]


def _check_single(step: Step) -> None:
    why = "a step before the training becomes an init container"
    for field in ("parallelism", "completions"):
        if (count := getattr(step.spec, field)) not in (None, 1):
            raise FieldError((*step.spec_at, field), f"must be 1, not {count}: {why}")
    if len(step.pod.get(at := ("spec", "containers"))) > 1:
        problem = f"must be only one: {why}; make each other container a step"
        raise FieldError(step.pod.origin(at), problem)


def read(document: Document, bundle: Bundle) -> None:
    source = validated(models.TrainingRuntime, document)
    name, _ = identity = _identity(source)
    same_name = [each for each in _documents(bundle) if name in str(each.value.get("metadata"))]
    for other, earlier in _candidates(same_name):
        if other is document:
            break
        is_same = (earlier.kind, _identity(earlier)) == (source.kind, identity)
        if is_same and earlier.spec != source.spec:
            problem = f"also the name of the runtime at {other.position}"
            raise FieldError(("metadata", "name"), problem)
    notes = Translation({})
    with located(as_runtime := TrainJobDocument(document.source, None, runtime=document)):
        _warn_ignored_fields(notes, Runtime(source))
    bundle.warn(document, source.warnings())
    bundle.warn(as_runtime, notes.warnings)
    bundle.runtimes.append(f"{source.kind.lower()}/{name}")


def _identity(source: models.TrainingRuntime) -> tuple[str, str | None]:
    metadata = source.kept_metadata()
    name = load(models.Named, {"name": metadata.get("name")}, ("metadata",)).name
    return name, metadata.get("namespace") if source.kind == "TrainingRuntime" else None


def _documents(bundle: Bundle) -> list[Document]:
    return [
        each
        for each in bundle.documents
        if isinstance(each.value, dict) and str(each.value.get("kind")).endswith("TrainingRuntime")
    ]


def _candidates(documents: list[Document]) -> list[tuple[Document, models.TrainingRuntime]]:
    """Returns the valid runtimes. An invalid runtime is reported when it is read itself."""
    found = []
    for document in documents:
        try:
            _identity(source := load(models.TrainingRuntime, document.value))
        except FieldError:
            continue
        found.append((document, source))
    return found


def find(
    bundle: Bundle, wanted: models.RuntimeRef, namespace: str | None
) -> tuple[Document | None, Runtime] | str:
    """Returns the runtime, or why it is missing. That is "" if the runtime's reader reports it."""
    candidates = _candidates(documents := _documents(bundle))
    named = [pair for pair in candidates if _identity(pair[1])[0] == wanted.name]
    # Where either has no namespace, the command line may yet give it the other's.
    fitting = [
        (document, source)
        for document, source in named
        if source.kind == wanted.kind and len({namespace, _identity(source)[1]} - {None}) < 2
    ]
    if fitting:
        document, source = min(fitting, key=lambda pair: _identity(pair[1])[1] != namespace)
        try:
            return document, Runtime(source)
        except FieldError:
            return ""
    if len(candidates) < len(documents):
        return ""
    if wanted.name in _BUILT_IN and wanted.kind == "ClusterTrainingRuntime":
        return None, Runtime(load(models.TrainingRuntime, _built_in_runtime(wanted.name)))
    return _missing(wanted, [source for _, source in candidates])


def _missing(wanted: models.RuntimeRef, sources: list[models.TrainingRuntime]) -> str:
    kinds = dict.fromkeys(_BUILT_IN, "ClusterTrainingRuntime")
    kinds |= {_identity(source)[0]: source.kind for source in sources}
    problem = (
        f"the {wanted.kind} {wanted.name} is not in the files, and is not looked up on a cluster; "
        f"pass it with another -f (`kubectl get {wanted.kind.lower()} {wanted.name} -o yaml` "
        "prints it)"
    )
    for close in get_close_matches(wanted.name, list(kinds), 1, cutoff=0.8):
        if (close, kinds[close]) == (wanted.name, wanted.kind):
            return f"{problem}; the runtime in the files is in another namespace"
        return f"{problem}; did you mean the {kinds[close]} {close}?"
    return problem


def warn_about_labels(notes: Translation, job: models.ReplicatedJob, at: Path) -> None:
    metadata = job.template.metadata
    if metadata.annotations or metadata.labels.keys() - {models.STEP_LABEL}:
        why = f"{models.NO_BATCH_JOB}; put labels and annotations on the pod template"
        notes.warn((*at, "template", "metadata"), f"changes nothing: {why}")


def _warn_ignored_fields(notes: Translation, runtime: Runtime) -> None:
    if runtime.spec.pod_group_policy.volcano:
        problem = "its settings change nothing: the PodGroup has only a size, a queue and a class"
        notes.warn((IN_RUNTIME, "spec", "podGroupPolicy", "volcano"), problem)
    success, trainer = runtime.job_set.success_policy, runtime.trainer.name
    targets = set(success.target_replicated_jobs or runtime.steps)
    if trainer not in targets or (success.operator == "Any" and len(targets) > 1):
        why = f"the job succeeds when {trainer} succeeds"
        notes.warn_ignored(runtime.job_set, JOB_SET, "success_policy", why)
    for step in runtime.steps.values():
        _warn_about_step(notes, step, runtime)


def _warn_about_step(notes: Translation, step: Step, runtime: Runtime) -> None:
    spec, at = step.spec, step.spec_at
    warn_about_labels(notes, step.source, step.at)
    if step is not runtime.trainer:
        why = f"the limits of {runtime.trainer.name} apply to the whole job"
        notes.warn_ignored(spec, at, "backoff_limit active_deadline_seconds", why)
    if step.pod.value["spec"].get("restartPolicy") not in (None, "OnFailure"):
        problem = "changes nothing: a failure is retried in its pod, up to backoffLimit"
        notes.warn((*at, "template", "spec", "restartPolicy"), problem)
    is_nodes = step is (runtime.hosts if runtime.policy.mpi else runtime.trainer)
    size = (runtime.policy.num_nodes or spec.parallelism or 1) if is_nodes else 1
    for name in ("parallelism", "completions"):
        if getattr(spec, name) not in (None, size):
            notes.warn_ignored(spec, at, name, "numNodes sets the size")


def _built_in_runtime(name: str) -> Json:
    policy, image = _BUILT_IN[name]
    pod = {"spec": {"containers": [{"name": "node", "image": image}]}}
    jobs = [
        {"name": each, "template": {"spec": {"template": pod}}}
        for each in (("launcher", "node") if "mpi" in policy else ("node",))
    ]
    return {
        "apiVersion": models.GROUP_VERSION,
        "kind": "ClusterTrainingRuntime",
        "metadata": {"name": name},
        "spec": {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": jobs}}},
    }
