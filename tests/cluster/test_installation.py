"""Installing, upgrading and removing, on a cluster that has no Paceline before or after."""

import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest
import yaml
from foreign_jobs import runtime, train_job

from cluster_harness import BUSYBOX
from harness import BIN, until
from paceline.backends.kubernetes import conventions
from paceline.installation.settings import GROUPS

IMAGE = os.environ["PACELINE_TEST_IMAGE"]
CHART = Path(__file__).parents[2] / "charts" / "paceline"
HOME = "paceline-system"
DEFINED = [
    "pacelineflavors.paceline.dev",
    "pacelinejobs.paceline.dev",
    "pacelinepriorityclasses.paceline.dev",
    "pacelinequeuealiases.paceline.dev",
    "pacelinequeues.paceline.dev",
    "scaleins.kai.alibabacloud.com",
    "scaleouts.kai.alibabacloud.com",
    "scalerequests.paceline.dev",
]
PARTS = "crd,clusterrole,clusterrolebinding,role,rolebinding,sa,svc,deploy,pdb,job,ns"
PARTS += ",validatingadmissionpolicy,validatingadmissionpolicybinding"
RESTRICTED = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
CONFINED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}


def run(*command, expect=0, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert expect in (None, done.returncode), done.stdout + done.stderr
    return done


def kubectl(*arguments, stdin=None):
    return run("kubectl", *arguments, stdin=stdin).stdout


def paceline(*arguments, expect=0):
    context = kubectl("config", "current-context").strip()
    return run(BIN / "paceline", *arguments, "--context", context, expect=expect)


def create(obj):
    kubectl("create", "-f", "-", stdin=json.dumps(obj))


def get(*what):
    found = json.loads(kubectl("get", *what, "--ignore-not-found", "-o", "json") or '{"items":[]}')
    return found.get("items", [found])


def names(*what):
    return sorted(f"{obj['kind']}/{obj['metadata']['name']}" for obj in get(*what))


def can(user, namespace, *request):
    asked = run("kubectl", "auth", "can-i", "--as", user, "-n", namespace, *request, expect=None)
    return {"yes": True, "no": False}[asked.stdout.split()[0]]


def installed():
    return names(PARTS, "-A", "-l", "paceline.dev/installed")


def owned(namespace):
    """What is in a namespace, but for what Kubernetes puts in each."""
    found = names("pod,svc,secret,configmap,lease", "-n", namespace)
    return [name for name in found if name != "ConfigMap/kube-root-ca.crt"]


def start_job(namespace):
    worker = {"image": BUSYBOX, "command": ["sleep", "3600"]}
    create(
        {
            "apiVersion": "paceline.dev/v1",
            "kind": "PacelineJob",
            "metadata": {"name": "sleeper", "namespace": namespace},
            "spec": {"framework": "generic", "roles": {"worker": worker}},
        }
    )
    await_round(namespace, 1)


def strand_pod(namespace, node):
    """Makes a pod such as the operator's, on a node that will never confirm its end."""
    about = {
        "name": "stranded",
        "namespace": namespace,
        "labels": {conventions.UID: "gone"},
        "finalizers": [conventions.FINALIZER],
    }
    spec = {"nodeName": node, "containers": [{"name": "main", "image": BUSYBOX}]}
    create({"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": spec})


def await_round(namespace, number):
    def status():
        return get("pj", "sleeper", "-n", namespace)[0].get("status", {})

    until(lambda: (now := status()).get("phase") == "Running" and now["round"] == number, status)


def assert_adopted(namespace, pod, next_round):
    """Only an operator that the pod's supervisor talks to can start another round in that pod."""
    paceline("restart", "sleeper", "-n", namespace)
    await_round(namespace, next_round)
    assert [p["metadata"]["uid"] for p in get("pod", "-n", namespace)] == [pod["metadata"]["uid"]]


@pytest.fixture
def make_namespace():
    made = []

    def make(level="privileged"):
        made.append(name := f"installation-{uuid.uuid4().hex[:6]}")
        labels = {"pod-security.kubernetes.io/enforce": level}
        create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        )
        until(lambda: get("sa", "default", "-n", name))
        return name

    assert installed() == [], "these tests need a cluster without Paceline"
    yield make
    for name in made:
        run("helm", "uninstall", "paceline", "-n", name, "--no-hooks", "--ignore-not-found")
    if installed():
        homes = [
            obj["metadata"]["namespace"]
            for obj in get("deploy", "-A", "-l", "paceline.dev/installed")
        ]
        paceline("uninstall", "--delete-jobs", "-n", *(homes or [HOME]))
    kubectl("delete", "ns", *made, "--wait=false")


@pytest.fixture
def silent_node():
    """What a node that is off looks like, without the wait for Kubernetes to notice."""
    spec = {"unschedulable": True}
    create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "silent"}, "spec": spec})
    yield "silent"
    kubectl("delete", "node", "silent")


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ([], {}),
        (
            ["--watch-namespace=a", "--watch-namespace=123", "--replicas=1", "--serve=all"],
            {"watchNamespaces": ["a", "123"], "replicas": 1, "serve": GROUPS},
        ),
        (
            ["--image-pull-policy=Always", "--image-pull-secret=one", "--image-pull-secret=no"],
            {"imagePullPolicy": "Always", "imagePullSecrets": ["one", "no"]},
        ),
        (
            ["--node-selector=spot=false", "--toleration=gpu:NoSchedule", "--limits=cpu=2"],
            {
                "nodeSelector": {"spot": "false"},
                "tolerations": [{"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}],
                "resources": {"limits": {"cpu": "2"}},
            },
        ),
    ],
)
def test_helm_and_the_command_make_the_same_objects(flags, values):
    def documents(text):
        return sorted(json.dumps(obj, sort_keys=True) for obj in yaml.safe_load_all(text))

    printed = paceline("install", "--dry-run", "-n", "ops", "--image", IMAGE, *flags).stdout
    rendered = run(
        *["helm", "template", "any", CHART, "-n", "ops", "--no-hooks", "--values", "-"],
        stdin=json.dumps({"image": IMAGE, **values}),
    ).stdout
    made_by_helm_itself = "apiVersion: v1\nkind: Namespace\nmetadata: {name: ops}\n"
    assert documents(printed) == documents(made_by_helm_itself + rendered)


@pytest.mark.parametrize(
    ("settings", "said"),
    [("replicas=1", "set image to"), ("image=i,watchNamespace=a", "watchNamespace")],
)
def test_helm_refuses_a_missing_or_misspelt_value(settings, said):
    assert said in run("helm", "template", CHART, "--set", settings, expect=1).stderr


def test_the_bundle_runs_in_a_restricted_pod_without_python(make_namespace):
    namespace = make_namespace("restricted")
    probe = """
import socket, ssl, subprocess, sys
sys.path.append("/.paceline/src")
import paceline.supervisor.main
tls = ssl.create_default_context(cafile="/var/run/secrets/kubernetes.io/serviceaccount/ca.crt")
host = "kubernetes.default"
print(tls.wrap_socket(socket.create_connection((host, 443)), server_hostname=host).version())
print(subprocess.check_output(["id", "-u"], text=True))
"""
    inject = {
        "name": "inject",
        "image": IMAGE,
        "command": ["python3", "-m", "paceline.installation.inject", "/.paceline"],
        "securityContext": CONFINED | {"runAsUser": 1234},
        "volumeMounts": [{"name": "bundle", "mountPath": "/.paceline"}],
    }
    main = {
        "name": "main",
        "image": BUSYBOX,
        "command": ["/.paceline/lib/ld.so", "--library-path", "/.paceline/lib"],
        "args": ["/.paceline/bin/python", "-I", "-S", "-B", "-c", probe],
        "securityContext": CONFINED | {"runAsUser": 4321},
        "volumeMounts": [{"name": "bundle", "mountPath": "/.paceline", "readOnly": True}],
    }
    spec = {
        "restartPolicy": "Never",
        "securityContext": RESTRICTED,
        "volumes": [{"name": "bundle", "emptyDir": {}}],
        "initContainers": [inject],
        "containers": [main],
    }
    about = {"name": "probe", "namespace": namespace}
    create({"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": spec})
    until(lambda: get("pod", "-n", namespace)[0]["status"]["phase"] in ("Succeeded", "Failed"))
    assert kubectl("logs", "probe", "-c", "main", "-n", namespace).split() == ["TLSv1.3", "4321"]


def test_the_command_installs_upgrades_and_uninstalls(make_namespace, silent_node):
    team, other = make_namespace(), make_namespace()
    operator = f"system:serviceaccount:{HOME}:paceline"

    refused = paceline("install", "--image", IMAGE, "--watch-namespace", "absent", expect=2)
    assert "cannot watch absent: there is no such namespace" in refused.stderr
    assert installed() == []
    stuck = paceline(
        *["install", "--image", IMAGE, "--node-selector", "pool=absent", "--timeout", "5"],
        *["--image-pull-secret", "absent"],
        expect=1,
    )
    assert "fits on no node" in stuck.stderr
    assert f"the pull secret absent is not in the namespace {HOME}" in stuck.stderr

    paceline("install", "--image", IMAGE)
    assert get("deploy", "paceline", "-n", HOME)[0]["status"]["availableReplicas"] == 2
    assert can(operator, other, "create", "pods")
    assert f"add -n {HOME}" in paceline("install", "--image", IMAGE, "-n", other, expect=2).stderr

    for user, role in [("reader", "view"), ("writer", "edit")]:
        kubectl("create", "rolebinding", user, "--user", user, "--clusterrole", role, "-n", team)
    until(lambda: can("reader", team, "watch", "pj"))
    until(lambda: can("writer", team, "patch", "pj", "--subresource", "scale"))
    assert not can("reader", team, "create", "pj")
    assert not can("writer", team, "patch", "pj", "--subresource", "status")

    start_job(team)
    [pod] = get("pod", "-n", team)
    paceline("install", "--image", IMAGE, "--watch-namespace", team, "--replicas", "1")
    assert not can(operator, other, "create", "pods")
    assert_adopted(team, pod, 2)

    assert f"{team}/sleeper" in paceline("uninstall", expect=2).stderr
    assert can(operator, team, "create", "pods")

    kubectl("scale", "deploy", "paceline", "-n", HOME, "--replicas", "0")
    strand_pod(other, silent_node)
    paceline("uninstall", "--delete-jobs")
    assert installed() == []
    assert owned(team) == owned(other) == []
    assert paceline("uninstall").stdout == "Paceline is not installed\n"


def define(group, kind, version):
    """As another operator would, over whatever is there."""
    schema = {"schema": {"openAPIV3Schema": {"type": "object"}}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"plural": f"{kind.lower()}s", "kind": kind},
        "versions": [{"name": version, "served": True, "storage": True} | schema],
    }
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    name = f"{kind.lower()}s.{group}"
    definition = json.dumps(head | {"metadata": {"name": name}, "spec": spec})
    kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", stdin=definition)
    return name


def test_others_definitions_are_neither_changed_nor_removed_and_ours_lose_nothing(make_namespace):
    home, groups = (
        make_namespace(),
        ["kai.alibabacloud.com", "kubeflow.org", "trainer.kubeflow.org"],
    )
    theirs = [define(groups[0], "ScaleOut", "v1alpha1"), define(groups[1], "MPIJob", "v2beta1")]
    runtimes = "clustertrainingruntimes.trainer.kubeflow.org"
    try:
        values = f"image=i,serve={{{','.join(groups)}}}"
        rendered = run("helm", "template", CHART, "--set", values, "--dry-run=server").stdout
        flags = [f"--serve={group}" for group in groups]
        done = paceline("install", "--image", IMAGE, "-n", home, "--replicas", "1", *flags)
        assert all(f"someone else has installed {name}" in done.stderr for name in theirs)
        ours = names("crd", "-l", "paceline.dev/installed")
        made = [
            f"{obj['kind']}/{obj['metadata']['name']}"
            for obj in yaml.safe_load_all(rendered)
            if obj
        ]
        assert ours == sorted(name for name in made if name.startswith("Custom"))
        assert not [name for name in ours if groups[0] in name or "mpijobs" in name]
        assert "CustomResourceDefinition/pytorchjobs.kubeflow.org" in ours

        theirs.append(define(groups[1], "JAXJob", "v1"))
        until(
            lambda: (
                f"no longer serving {theirs[-1]}" in kubectl("logs", "-n", home, "deploy/paceline")
            )
        )
        create(runtime({"torch": {}}))
        create(train_job("absent", metadata={"namespace": home}))
        assert f"not finished: {home}/job" in paceline("uninstall", "-n", home, expect=2).stderr
        said = paceline("uninstall", "-n", home, "--delete-jobs").stderr
        assert f"deleting every TrainJob of {groups[2]}: {home}/job" in said
        assert f"kept the definition {runtimes}, because it holds own" in said
        assert [get("crd", name)[0]["metadata"]["generation"] for name in theirs] == [1, 1, 2]
    finally:
        kubectl("delete", "crd", *theirs, runtimes, "--ignore-not-found")


def test_helm_installs_upgrades_and_uninstalls_and_jobs_outlive_it(make_namespace):
    home, team = make_namespace("restricted"), make_namespace()

    def helm(verb, *settings):
        values = ",".join([f"image={IMAGE}", "replicas=1", *settings])
        run("helm", verb, "paceline", CHART, "-n", home, "--set", values, "--wait", "--timeout=90s")

    helm("install")
    start_job(team)
    helm("upgrade", f"watchNamespaces={{{team}}}")
    everywhere = names("clusterrolebinding", "-l", "paceline.dev/installed")
    assert everywhere == ["ClusterRoleBinding/paceline-scheduler"]
    assert "helm upgrade" in paceline("install", "--image", IMAGE, "-n", home, expect=2).stderr
    assert "helm uninstall" in paceline("uninstall", "-n", home, expect=2).stderr
    [pod] = get("pod", "-n", team)
    assert pod["metadata"]["finalizers"] == [conventions.FINALIZER]

    run("helm", "uninstall", "paceline", "-n", home, "--timeout=90s")
    assert installed() == [f"CustomResourceDefinition/{name}" for name in DEFINED]
    [left] = get("pod", "-n", team)
    assert (left["status"]["phase"], left["metadata"].get("finalizers")) == ("Running", None)

    helm("install")
    assert_adopted(team, pod, 2)

    run("helm", "uninstall", "paceline", "-n", home, "--no-hooks")
    paceline("uninstall", "--delete-jobs", "-n", home)
    assert installed() == owned(team) == []
    assert get("ns", home)[0]["status"]["phase"] == "Active"
    until(lambda: owned(home) == [], lambda: owned(home))
