"""What `paceline install` would put in a cluster, and what it refuses without asking one."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from harness import BIN
from paceline.installation import chart
from paceline.installation.manifests import secret_policy
from paceline.installation.manifests.objects import objects

CHART = Path(__file__).parents[3] / "charts" / "paceline"


def paceline(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "PACELINE_CONTEXT"}
    return subprocess.run([BIN / "paceline", *arguments], env=env, capture_output=True, text=True)


def named(found, kind, name):
    return [obj for obj in found if (obj["kind"], obj["metadata"]["name"]) == (kind, name)]


def rights(found, account):
    """Each thing that a service account is allowed, as (namespace, resource, name, verb)."""
    return {
        (binding["metadata"].get("namespace"), resource, name, verb)
        for binding in found
        if any(subject["name"] == account for subject in binding.get("subjects", []))
        for role in named(found, binding["roleRef"]["kind"], binding["roleRef"]["name"])
        for rule in role["rules"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [None])
        for verb in rule["verbs"]
    }


def test_the_chart_is_what_its_source_makes():
    kept = {str(p.relative_to(CHART)): p.read_text() for p in CHART.rglob("*") if p.is_file()}
    assert kept == chart.files(), "run: python -m paceline.installation.chart charts/paceline"


def test_the_chart_has_the_policy_whole_and_an_editor_no_verb_that_returns_a_secret():
    written = (CHART / "templates/secret-policy.yaml").read_text().partition("\n")[2]
    assert list(yaml.safe_load_all(written)) == secret_policy.objects()
    [editor] = named(objects("ops", {"image": "i"}), "ClusterRole", "paceline-editor")
    verbs = [rule["verbs"] for rule in editor["rules"] if "secrets" in rule["resources"]]
    assert verbs == [["create", "update", "delete"]]


def test_every_flag_reaches_the_operators_pod():
    printed = paceline(
        *["install", "--dry-run", "-n", "ops", "--image", "example.com:5000/paceline:1"],
        *["--image-pull-policy", "Always", "--image-pull-secret", "one", "--replicas", "3"],
        *["--watch-namespace", "a", "--watch-namespace", "123", "--watch-namespace", "a"],
        *["--node-selector", "example.com/pool=system,spot=false", "--requests", "cpu=1"],
        *["--toleration", "dedicated=ops:NoSchedule", "--toleration", "example.com/gpu"],
        *["--quota-only", "--placement-timeout", "900", "--autoscaler", "edl", "--max-load", ".8"],
    )
    assert printed.returncode == 0, printed.stderr
    found = list(yaml.safe_load_all(printed.stdout))
    [deployment] = named(found, "Deployment", "paceline")
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert (deployment["metadata"]["namespace"], deployment["spec"]["replicas"]) == ("ops", 3)
    assert container["command"] + container["args"] == [
        *["paceline", "operator", "--image", "example.com:5000/paceline:1"],
        *["--image-pull-policy", "Always", "--image-pull-secret", "one"],
        *["--watch-namespace", "a", "--watch-namespace", "123"],
        *["--quota-only", "--placement-timeout", "900", "--autoscaler", "edl", "--max-load", "0.8"],
    ]
    assert container["imagePullPolicy"] == "Always"
    assert container["resources"] == {
        "requests": {"cpu": "1", "memory": "128Mi"},
        "limits": {"memory": "1Gi"},
    }
    assert pod["imagePullSecrets"] == [{"name": "one"}]
    assert pod["nodeSelector"] == {"example.com/pool": "system", "spot": "false"}
    assert pod["tolerations"] == [
        {"key": "dedicated", "operator": "Equal", "value": "ops", "effect": "NoSchedule"},
        {"key": "example.com/gpu", "operator": "Exists"},
    ]
    # Applied by kubectl to a namespace that exists, a mark would have uninstall delete it.
    assert found[0] == {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "ops"}}


def test_the_operator_reads_no_secret_but_its_own_and_only_reads_nodes():
    allowed = rights(objects("ops", {"image": "i"}), "paceline")
    assert {right for right in allowed if right[1] == "secrets" and right[3] != "create"} == {
        ("ops", "secrets", "paceline-authority", "get"),
        ("ops", "secrets", "paceline-authority", "update"),
    }
    assert {right[3] for right in allowed if right[1].startswith("nodes")} == {"list", "watch"}
    assert not [right for right in allowed if "*" in right]


def test_an_operator_that_watches_a_few_namespaces_has_no_rights_in_the_rest():
    allowed = rights(objects("ops", {"image": "i", "watchNamespaces": ["a", "b"]}), "paceline")
    assert {right[0] for right in allowed} == {"a", "b", "ops", "kube-node-lease", None}
    assert {right[1] for right in allowed if right[0] is None} == {
        *["nodes", "namespaces", "priorityclasses", "pacelinequeues", "pacelinequeues/status"],
        *["pacelineflavors", "pacelinepriorityclasses"],
        *["resourceflavors", "workloadpriorityclasses"],
    }
    assert {right[0] for right in allowed if right[1] == "pods"} == {"a", "b"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--image", ""], "--image cannot be ''"),
        (["--image", "two words"], "--image cannot be 'two words'"),
        (["-n", "Ops"], "--namespace cannot be 'Ops'"),
        (["--watch-namespace", "a,b"], "--watch-namespace cannot be 'a,b'"),
        (["--image-pull-secret", "a/b"], "--image-pull-secret cannot be 'a/b'"),
        (["--replicas", "0"], "--replicas"),
        (["--node-selector", "pool"], "write it like pool=system"),
        (["--toleration", "gpu:Never"], "NoSchedule, PreferNoSchedule, NoExecute"),
        (["--limits", "memory=lots"], "--limits: 'lots' is not a quantity"),
        (["--requests", "memory=2Gi"], "2Gi, is above its limit, 1Gi"),
    ],
)
def test_a_bad_setting_is_refused_by_name(flags, said):
    refused = paceline("install", "--dry-run", "--image", "i", *flags)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert said in refused.stderr


@pytest.mark.parametrize("command", [["install", "--image", "i"], ["uninstall"]])
def test_no_cluster_is_guessed(command):
    refused = paceline(*command)
    assert refused.returncode == 2
    assert "name the cluster with --context" in refused.stderr
