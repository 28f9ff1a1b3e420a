"""Reads AIMaster's `aimasterSpec` or replica, on a job of any of Kubeflow's kinds."""

from paceline.api.documents import Path
from paceline.errors import FieldError
from paceline.formats.foreign import JOB, Foreign, Translation
from paceline.formats.kubeflow.aimaster_status import READY_ANNOTATION, ROLE
from paceline.formats.kubeflow.monitor_policy import Policy, Settings
from paceline.formats.replicas import ReplicaSpec, Restart, Role
from paceline.frameworks.helpers import variable_for
from paceline.json_types import Json

GROUP = "training.pai.ai"
REPLICA = "AIMaster"
MONITORING = "pai.ai/enable-error-monitoring"
_POD_FINALIZER = "training.pai.io/preempt-protector"
_ADDRESS = "DEEPRECMASTER_ADDR"
_PORT, _PORT_NAME = 2222, "tfjob-port"
_SPEC = ("spec", "aimasterSpec")
_MONITOR_FIELDS = ("hangTimeoutSeconds", "finishTimeoutSeconds", "maxSameError", "maxFailureRate")


class Spec(Foreign):
    enabled: bool = True
    image: str = ""
    service_account_name: str = ""
    restart_policy: Restart = None
    job_monitor_policy: Policy | None = None
    extra_args: str = ""


def apply(job: Translation, spec: Spec | None, replica: ReplicaSpec | None, at: Path) -> None:
    """Adds AIMaster to a job whose training roles are complete. `at` is the path of `replica`."""
    training = dict(job.spec["roles"])
    if replica and replica.replicas:
        if spec:
            job.warn(_SPEC, f"changes nothing: the {REPLICA} replica overrides it")
        settings, helper = _from_replica(job, replica, at)
    elif spec and spec.enabled:
        settings, helper = _from_spec(job, spec)
    else:
        if spec:
            names = "image service_account_name restart_policy job_monitor_policy extra_args"
            job.warn_ignored(spec, _SPEC, names, "enabled is false")
        else:
            _apply_annotation(job, has_policy=False)
        return
    job.metadata["annotations"] = job.metadata.get("annotations", {}) | READY_ANNOTATION
    if settings.exist:
        settings.apply(training)
        for name in training:
            job.put(f"roles.{name}.knownAs.finalizer", _POD_FINALIZER)
    _apply_annotation(job, has_policy=settings.exist)
    if helper:
        _publish_address(job, helper, training)


def _from_replica(job: Translation, replica: ReplicaSpec, at: Path) -> tuple[Settings, Role | None]:
    helper = Role(job, ROLE, replica, at, main=ROLE)
    helper.require_one_replica()
    own = replica.template["spec"].get("restartPolicy")
    helper.restart(replica.restart_policy or own or "Never")
    settings = Settings(job, None, at)
    settings.read_flags(helper.line.split(), (*at, "template"), passed_on=True)
    return settings, helper


def _from_spec(job: Translation, spec: Spec) -> tuple[Settings, Role | None]:
    policy, extra = spec.job_monitor_policy, spec.extra_args.split()
    settings = Settings(job, policy, (*_SPEC, "jobMonitorPolicy") if policy else _SPEC)
    settings.read_flags(extra, (*_SPEC, "extraArgs"), passed_on=bool(spec.image))
    if not spec.image:
        why = "with no image, Paceline's monitor runs instead of an AIMaster pod"
        job.warn_ignored(spec, _SPEC, "service_account_name restart_policy", why)
        return settings, None
    container = {
        "name": ROLE,
        "image": spec.image,
        "args": [*(policy.flags() if policy else ()), *extra],
        "env": [
            {"name": "JOB_NAME", "value": JOB},
            {"name": "JOB_TYPE", "value": job.source_kind.removesuffix("Job")},
            {"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        ],
        "ports": [{"name": _PORT_NAME, "containerPort": _PORT}],
        "resources": {
            "requests": {"cpu": "1", "memory": "1Gi"},
            "limits": {"cpu": "4", "memory": "8Gi"},
        },
    }
    pod = {"serviceAccountName": spec.service_account_name or "default", "containers": [container]}
    helper = Role(job, ROLE, ReplicaSpec(template={"spec": pod}), _SPEC)
    helper.restart(spec.restart_policy or "Never")
    return settings, helper


def _apply_annotation(job: Translation, *, has_policy: bool) -> None:
    """Applies the monitoring annotation. It changes only `monitor`, which may change live."""
    at = ("metadata", "annotations", MONITORING)
    written = job.metadata.get("annotations", {}).get(MONITORING)
    if written is None and has_policy:
        job.metadata["annotations"][MONITORING] = "true"
    elif has_policy and str(written).lower() == "false":
        monitor = job.spec["monitor"]
        if off := [name for name in _MONITOR_FIELDS if monitor.pop(name, None) is not None]:
            job.warn(at, f"turns off what the policy has set: {', '.join(off)}")
    elif str(written).lower() == "true" and not has_policy:
        job.put("monitor.maxSameError", Policy().max_num_of_same_error, at)
    elif has_policy and str(written).lower() != "true":
        raise FieldError(at, 'must be "true" or "false"')


def _publish_address(job: Translation, helper: Role, training: dict[str, Json]) -> None:
    helper.put("helper", True)
    helper.put("knownAs.host", host := f"{JOB}-{ROLE}")
    helper.label({"group-name": GROUP, "job-name": JOB, "replica-type": ROLE})
    port = helper.port_named(_PORT_NAME) or _PORT
    for name in (*training, ROLE):
        role = job.spec["roles"][name]
        # The ranks get an address that is right on one machine too.
        job.put(f"roles.{name}.knownAs.env.{_ADDRESS}", f"$({variable_for(ROLE)}):{port}")
        containers = role["template"]["spec"]["containers"]
        for other in containers if len(containers) > 1 else ():
            env = other.get("env") or []
            is_set = any(variable["name"] == _ADDRESS for variable in env)
            if other.get("name") != role.get("mainContainer") and not is_set:
                other["env"] = [*env, {"name": _ADDRESS, "value": f"{host}:{port}"}]
