"""The roles of the operator, of users, and of the hook that follows `helm uninstall`."""

from typing import Any

from paceline.formats.integrations.kinds import JOB_KINDS, RUNTIME_KINDS, Kind
from paceline.installation.manifests import secret_policy
from paceline.installation.manifests.names import AUTHORITY, NAME, manifest
from paceline.installation.manifests.template import ITEM, NAMESPACE, Each, Value, When
from paceline.json_types import Json
from paceline.kube.resources import DEFINITIONS, JOBS, LEASES, REQUEST_KINDS, SHARING_KINDS

_RBAC = "rbac.authorization.k8s.io"
_GROUPS = {
    kind.plural: kind.group_version.partition("/")[0]
    for kind in (DEFINITIONS, JOBS, LEASES, *REQUEST_KINDS, *SHARING_KINDS)
}
_KUEUE = "kueue.x-k8s.io"
_NODE_LEASES = "kube-node-lease"


def of_operator() -> list[Any]:
    runs_jobs = [
        _rule("pacelinejobs", "get list watch patch delete"),
        _rule("pacelinejobs/status", "update"),
        # Some clusters require this to create an object that blocks its owner's deletion.
        _rule("pacelinejobs/finalizers", "update"),
        # Those clusters also require the right to delete an object in order to set its owner.
        *_of_requests("list watch patch delete"),
        *_of_requests("update", "/status"),
        _rule("pods", "get list watch create patch delete"),
        _rule("pods/log", "get"),
        _rule("services", "get create"),
        _rule("secrets", "create"),
        _rule("configmaps", "get create update"),
        _rule("events", "create list"),
        _rule("resourcequotas", "list"),
        _rule("pacelinequeuealiases", "list watch"),
        _foreign(_KUEUE, "workloads", "list watch create update patch delete"),
        _foreign(_KUEUE, "workloads/status", "update"),
        _foreign("scheduling.volcano.sh", "podgroups", "create patch delete"),
        _foreign("scheduling.x-k8s.io", "podgroups", "create patch delete"),
        When("serve", [_rule("pacelinejobs", "create"), _rule("persistentvolumeclaims", "create")]),
        _of_served(JOB_KINDS, "list watch patch delete"),
        _of_served(JOB_KINDS, "update", "/status", "/finalizers"),
        _of_served(RUNTIME_KINDS[:1], "get"),
    ]
    # None of these is in a namespace.
    schedules = [
        *(_rule(kind.plural, "list watch") for kind in SHARING_KINDS if not kind.namespaced),
        _rule("pacelinequeues/status", "patch"),
        _rule("nodes", "list watch"),
        _rule("namespaces", "list watch"),
        _foreign("scheduling.k8s.io", "priorityclasses", "get list watch"),
        _foreign(_KUEUE, "resourceflavors", "get"),
        _foreign(_KUEUE, "workloadpriorityclasses", "get"),
    ]
    scheduler = _role("paceline-scheduler", None, schedules)
    # Kubernetes cannot limit `create` to a name.
    leads = [
        _rule("leases", "create"),
        _rule("leases", "get update", NAME),
        _rule("secrets", "create"),
        _rule("secrets", "get update", AUTHORITY),
        _rule("services", "get", NAME),
    ]
    operator = _role("paceline-operator", None, runs_jobs)
    leader = _role("paceline-leader", NAMESPACE, leads)
    node_leases = _role("paceline-node-leases", _NODE_LEASES, [_rule("leases", "get")])
    everywhere = [_rule(DEFINITIONS.plural, "list watch"), _of_served(RUNTIME_KINDS[1:], "get")]
    server = _role("paceline-server", None, everywhere)
    return [
        manifest("v1", "ServiceAccount", NAME, NAMESPACE),
        When("serve", [server, _binding(server, None, NAME)]),
        operator,
        When("watchNamespaces", [_binding(operator, None, NAME)], empty=True),
        Each("watchNamespaces", [_binding(operator, ITEM, NAME)]),
        scheduler,
        _binding(scheduler, None, NAME),
        leader,
        _binding(leader, NAMESPACE, NAME),
        node_leases,
        _binding(node_leases, _NODE_LEASES, NAME),
    ]


def of_users() -> list[Json]:
    """Returns roles that are enough for the command line, and aggregate into the usual roles."""
    reads = [
        _rule("pacelinejobs", "get list watch"),
        *_of_requests("get list watch"),
        _of_served(JOB_KINDS + RUNTIME_KINDS, "get list watch"),
        *(_rule(kind.plural, "get list watch") for kind in SHARING_KINDS),
        _rule("pods", "get list watch"),
        _rule("pods/log", "get"),
        _rule("configmaps", "get"),
    ]
    writes = [
        _rule("pacelinejobs", "create update patch delete"),
        _rule("pacelinejobs/scale", "get update patch"),
        *_of_requests("create update patch delete"),
        _of_served(JOB_KINDS + RUNTIME_KINDS[:1], "create update patch delete"),
        _of_served(JOB_KINDS, "get update patch", "/scale"),
        # The admission policy confines these. It could not confine `patch`, because a JSON patch
        # can copy a value into a field that the server quotes in an error, before admission.
        # Some clusters let only those who may delete a Secret set its owner, as `--workdir` does.
        _rule("secrets", "create update delete"),
        _foreign("paceline.dev", secret_policy.MARKER, "use"),
        _rule("configmaps", "create patch"),
    ]
    return [
        _role("paceline-viewer", None, reads, part_of=("view",)),
        _role("paceline-editor", None, reads + writes, part_of=("edit", "admin")),
    ]


def of_cleanup(name: str) -> list[Json]:
    """Returns roles for all namespaces, because pods may be left in an unwatched namespace."""
    finalizers = [_rule("pods", "list patch"), _foreign(_KUEUE, "workloads", "list patch")]
    everywhere = _role(name, None, [_rule("pacelinejobs", "list"), *finalizers])
    in_namespace = _role(
        name, NAMESPACE, [_rule("leases", "delete", NAME), _rule("secrets", "delete", AUTHORITY)]
    )
    return [
        manifest("v1", "ServiceAccount", name, NAMESPACE),
        everywhere,
        _binding(everywhere, None, name),
        in_namespace,
        _binding(in_namespace, NAMESPACE, name),
    ]


def _of_requests(verbs: str, subresource: str = "") -> list[Json]:
    return [_rule(kind.plural + subresource, verbs) for kind in REQUEST_KINDS]


def _of_served(kinds: list[Kind], verbs: str, *subresources: str) -> When:
    plurals = dict.fromkeys(kind.plural + each for kind in kinds for each in subresources or [""])
    rule = {"apiGroups": Value("serve"), "resources": list(plurals), "verbs": verbs.split()}
    return When("serve", [rule])


def _rule(resource: str, verbs: str, name: str | None = None) -> Json:
    return {
        "apiGroups": [_GROUPS.get(resource.partition("/")[0], "")],
        "resources": [resource],
        **({"resourceNames": [name]} if name else {}),
        "verbs": verbs.split(),
    }


def _foreign(group: str, resource: str, verbs: str) -> Json:
    return _rule(resource, verbs) | {"apiGroups": [group]}


def _role(name: str, namespace: Any, rules: list[Any], part_of: tuple[str, ...] = ()) -> Json:
    labels = {f"{_RBAC}/aggregate-to-{role}": "true" for role in part_of}
    role = manifest(f"{_RBAC}/v1", "Role" if namespace else "ClusterRole", name, namespace)
    role["metadata"]["labels"] |= labels
    return role | {"rules": rules}


def _binding(role: Json, namespace: Any, account: str) -> Json:
    name, kind = role["metadata"]["name"], "RoleBinding" if namespace else "ClusterRoleBinding"
    reference = {"apiGroup": _RBAC, "kind": role["kind"], "name": name}
    subject = {"kind": "ServiceAccount", "name": account, "namespace": NAMESPACE}
    return manifest(f"{_RBAC}/v1", kind, name, namespace, roleRef=reference, subjects=[subject])
