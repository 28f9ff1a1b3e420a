"""The settings of an installation. Their names are those of the chart's values."""

from dataclasses import dataclass
from typing import Any

DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
DNS_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
PULL_POLICIES = ["Always", "IfNotPresent", "Never"]
# Those of `formats.integrations.kinds`, which is too slow to import for a command's help.
GROUPS = [
    "kubeflow.org",
    "training.pai.ai",
    "trainer.kubeflow.org",
    "kai.alibabacloud.com",
    "paddlepaddle.org",
]


@dataclass(frozen=True)
class Setting:
    default: Any
    meaning: str
    schema: dict[str, Any]


def _names(pattern: str) -> dict[str, Any]:
    items = {"type": "string", "pattern": f"^{pattern}$"}
    return {"type": "array", "uniqueItems": True, "items": items}


SETTINGS = {
    "image": Setting(
        "",
        "Paceline's image, which you build and push. Job pods pull it too.",
        {"type": "string", "pattern": r"^\S*$"},
    ),
    "imagePullPolicy": Setting(
        "",
        "Always, IfNotPresent or Never. If empty, Kubernetes chooses by the tag.",
        {"enum": ["", *PULL_POLICIES]},
    ),
    "imagePullSecrets": Setting(
        [],
        "Names of Secrets. Each must be in the operator's namespace and in those of jobs.",
        _names(DNS_NAME),
    ),
    "watchNamespaces": Setting(
        [], "The namespaces whose jobs are run. If empty, all of them.", _names(DNS_LABEL)
    ),
    "etOperatorKinds": Setting(
        True,
        "Defines et-operator's ScaleOut and ScaleIn, unless someone else has defined its kinds.",
        {"type": "boolean"},
    ),
    "serve": Setting(
        [],
        f"API groups whose job kinds are defined and served: {', '.join(GROUPS)}.",
        {"type": "array", "uniqueItems": True, "items": {"enum": GROUPS}},
    ),
    "quotaOnly": Setting(
        False,
        "Admits jobs by quota alone, so that pending pods can trigger a node autoscaler.",
        {"type": "boolean"},
    ),
    "placementTimeout": Setting(
        0,
        "The seconds that an admitted pod may wait for a node. If 0, 300.",
        {"type": "integer", "minimum": 0},
    ),
    "autoscaler": Setting(
        "",
        "How autoscaled jobs share idle capacity: learning or edl. If empty, learning.",
        {"enum": ["", "learning", "edl"]},
    ),
    "maxLoad": Setting(
        0,
        "The share of the cluster that autoscaling may fill. If 0, 0.97.",
        {"type": "number", "minimum": 0, "maximum": 1},
    ),
    "metricsSecret": Setting(
        "",
        "A Secret in the operator's namespace. Its key token protects /metrics on port 8080.",
        {"type": "string", "pattern": f"^({DNS_NAME})?$"},
    ),
    "webhookSecret": Setting(
        "",
        "A Secret in the operator's namespace. Its key url is called when a job ends or hangs.",
        {"type": "string", "pattern": f"^({DNS_NAME})?$"},
    ),
    "logFormat": Setting(
        "", "The log format: text or json. If empty, text.", {"enum": ["", "text", "json"]}
    ),
    "replicas": Setting(
        2, "Operator pods. One leads, and the others stand by.", {"type": "integer", "minimum": 1}
    ),
    "nodeSelector": Setting(
        {},
        "Labels of the nodes that the operator may run on.",
        {"type": "object", "additionalProperties": {"type": "string"}},
    ),
    "tolerations": Setting(
        [], "The operator's tolerations.", {"type": "array", "items": {"type": "object"}}
    ),
    "resources": Setting(
        {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
        "The resources of each operator pod. A limit on CPU would slow down recovery.",
        {"type": "object"},
    ),
}


def with_defaults(chosen: dict[str, Any]) -> dict[str, Any]:
    """Merges the chosen values over the defaults as Helm does: mappings merge, lists do not."""
    return _merged({name: setting.default for name, setting in SETTINGS.items()}, chosen)


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    return under | {
        key: _merged(under.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in over.items()
    }
