"""The objects of an installation: the one source of both `paceline install` and the Helm chart."""

from paceline.installation.crds import definitions
from paceline.installation.manifests import rbac, secret_policy
from paceline.installation.manifests.names import NAME, OPERATOR_PODS, manifest
from paceline.installation.manifests.template import (
    ITEM,
    NAMESPACE,
    Each,
    Value,
    When,
    fill,
    optional,
)
from paceline.installation.settings import with_defaults
from paceline.json_types import Json

_IMAGE = Value("image", missing="set image to the Paceline image that you have built and pushed")


def objects(namespace: str, chosen: Json) -> list[Json]:
    """Returns all objects except the namespace, in an order in which they can be applied."""
    templates = [*rbac.of_users(), *rbac.of_operator(), *operator()]
    values = with_defaults(chosen)
    crds = definitions.native()
    crds += definitions.of_et_operator() if values["etOperatorKinds"] else []
    crds += [each for each in definitions.served() if each["spec"]["group"] in values["serve"]]
    return [*crds, *secret_policy.objects(), *fill(templates, namespace, values)]


def namespace_object(name: str) -> Json:
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


def operator() -> list[Json]:
    service = {
        "selector": OPERATOR_PODS,
        "ports": [{"name": "supervisors", "port": 8443, "targetPort": "supervisors"}],
    }
    # Neither a single pod nor a broken pod may block a drain.
    budget = {
        "selector": {"matchLabels": OPERATOR_PODS},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    # If the new pods cannot start, the old operator keeps running.
    surge = {"maxUnavailable": 0, "maxSurge": "100%"}
    deployment = {
        "replicas": Value("replicas"),
        "selector": {"matchLabels": OPERATOR_PODS},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": surge},
        "template": {"metadata": {"labels": OPERATOR_PODS}, "spec": _operator_pod()},
    }
    return [
        manifest("v1", "Service", NAME, NAMESPACE, spec=service),
        manifest("policy/v1", "PodDisruptionBudget", NAME, NAMESPACE, spec=budget),
        manifest("apps/v1", "Deployment", NAME, NAMESPACE, spec=deployment),
    ]


def cleanup_hook() -> list[Json]:
    """Returns a Job that runs after Helm has deleted the operator, and removes finalizers."""
    name = "paceline-cleanup"
    container = {"args": ["uninstall", "--after-helm", "--namespace", NAMESPACE]}
    pod = _pod(name, container) | {"restartPolicy": "Never"}
    spec = {"backoffLimit": 2, "activeDeadlineSeconds": 180, "template": {"spec": pod}}
    job = manifest("batch/v1", "Job", name, NAMESPACE, spec=spec)
    hook = {
        "helm.sh/hook": "post-delete",
        "helm.sh/hook-delete-policy": "before-hook-creation,hook-succeeded,hook-failed",
    }
    shown = {
        "helm.sh/hook-weight": "1",
        "helm.sh/hook-output-log-policy": "hook-succeeded,hook-failed",
    }
    return [
        *(_annotated(made, hook) for made in rbac.of_cleanup(name)),
        _annotated(job, hook | shown),
    ]


def _annotated(made: Json, annotations: dict[str, str]) -> Json:
    return made | {"metadata": made["metadata"] | {"annotations": annotations}}


def _operator_pod() -> Json:
    container = {
        "args": [
            "operator",
            "--image",
            _IMAGE,
            When("imagePullPolicy", ["--image-pull-policy", Value("imagePullPolicy")]),
            Each("imagePullSecrets", ["--image-pull-secret", ITEM]),
            Each("watchNamespaces", ["--watch-namespace", ITEM]),
            Each("serve", ["--serve", ITEM]),
            When("quotaOnly", ["--quota-only"]),
            When(
                "placementTimeout", ["--placement-timeout", Value("placementTimeout", as_text=True)]
            ),
            When("autoscaler", ["--autoscaler", Value("autoscaler")]),
            When("maxLoad", ["--max-load", Value("maxLoad", as_text=True)]),
            When("logFormat", ["--log-format", Value("logFormat")]),
        ],
        "env": [
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {
                "name": "POD_NAMESPACE",
                "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}},
            },
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            _from_secret("PACELINE_METRICS_TOKEN", "metricsSecret", "token"),
            _from_secret("PACELINE_WEBHOOK_URL", "webhookSecret", "url"),
        ],
        "ports": [
            {"name": "supervisors", "containerPort": 8443},
            {"name": "health", "containerPort": 8080},
        ],
        "startupProbe": _probe("/healthz", every=1, failures=120),
        "livenessProbe": _probe("/healthz", every=10, failures=3),
        "readinessProbe": _probe("/readyz", every=2, failures=5),
    }
    spread = {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": OPERATOR_PODS},
        # Pods that an upgrade is about to remove must not count.
        "matchLabelKeys": ["pod-template-hash"],
    }
    return _pod(NAME, container) | {"topologySpreadConstraints": [spread]}


def _from_secret(variable: str, setting: str, key: str) -> When:
    source = {"secretKeyRef": {"name": Value(setting), "key": key}}
    return When(setting, [{"name": variable, "valueFrom": source}])


def _probe(path: str, *, every: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": "health"},
        "periodSeconds": every,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _pod(name: str, container: Json) -> Json:
    """Returns a pod that meets the `restricted` level. The cluster may assign its user."""
    return {
        "serviceAccountName": name,
        # Our own Service would otherwise fill the environment with PACELINE_ variables.
        "enableServiceLinks": False,
        "imagePullSecrets": When(
            "imagePullSecrets", [[Each("imagePullSecrets", [{"name": ITEM}])]]
        ),
        "nodeSelector": optional("nodeSelector"),
        "tolerations": optional("tolerations"),
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "tmp", "emptyDir": {}}],
        "containers": [
            {
                "name": name,
                "image": _IMAGE,
                "imagePullPolicy": optional("imagePullPolicy"),
                "command": ["paceline"],
                **container,
                "resources": optional("resources"),
                "securityContext": {
                    "allowPrivilegeEscalation": False,
                    "readOnlyRootFilesystem": True,
                    "capabilities": {"drop": ["ALL"]},
                },
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
            }
        ],
    }
