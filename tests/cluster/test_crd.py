"""The CRD, as a real API server enforces it.

Jobs are suspended and nothing here depends on what was stored last, because an operator may be at
work on them too.
"""

import copy
import json
import subprocess
import uuid
from pathlib import Path

import pytest
from pydantic import ValidationError

from harness import until
from paceline.api.documents import read_documents
from paceline.api.manifest import Job, Role, Spec
from paceline.api.status import Condition, Ending, Grant, Group, Incident, RoleStatus, Status
from paceline.errors import FieldError
from paceline.installation.crds.job import crd
from paceline.kube.resources import JOBS

EXAMPLE = Path(__file__).parents[2] / "examples/digits/job.yaml"
TEMPLATE = {"spec": {"containers": [{"name": "a", "image": "i"}, {"name": "b", "image": "i"}]}}
ELASTIC = {"replicas": 2, "minReplicas": 1, "maxReplicas": 4}


class Kubectl:
    def __init__(self, namespace):
        self.namespace = namespace

    def attempt(self, *words, given=None):
        command = ["kubectl", "-n", self.namespace, *words, *(["-f", "-"] if given else [])]
        return subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)

    def __call__(self, *words, given=None):
        done = self.attempt(*words, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, *words, given=None):
        done = self.attempt(*words, given=given)
        assert done.returncode != 0, done.stdout
        return done.stderr

    def verdicts(self, *words, jobs):
        """What the server says against each job; one call, because kubectl is slow to start."""
        done = self.attempt(*words, "-o", "name", given=listed(jobs))
        accepted = {line.partition("/")[2] for line in done.stdout.split()}
        errors = done.stderr.replace('\\"', '"').split("Error from server")
        return {
            name: None if name in accepted else next(e for e in errors if f'"{name}" is inv' in e)
            for name in (job["metadata"]["name"] for job in jobs)
        }


def job(name, worker=None, **spec):
    spec = {"roles": {"worker": worker or {}}, "runPolicy": {"suspend": True}} | spec
    head = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob"}
    return head | {"metadata": {"name": name}, "spec": spec}


def listed(jobs):
    return {"apiVersion": "v1", "kind": "List", "items": jobs}


def merge(name, patch):
    return "patch", "pj", name, "--type=merge", "-p", json.dumps(patch)


@pytest.fixture(scope="module")
def kubectl():
    kubectl, definition = Kubectl(f"crd-{uuid.uuid4().hex[:8]}"), crd()
    name = f"crd/{definition['metadata']['name']}"
    if not kubectl("get", name, "--ignore-not-found"):
        kubectl("apply", "--server-side", given=definition)
        kubectl("wait", name, "--for=condition=Established")
    kubectl("create", "namespace", kubectl.namespace)
    yield kubectl
    # A namespace is emptied only after some seconds, and a job that is left stops `uninstall`.
    kubectl("delete", "--raw", JOBS.path(kubectl.namespace))  # --all deletes only five a second
    until(lambda: not kubectl("get", "pj", "-o", "name"), pause=0.5)
    kubectl("delete", "namespace", kubectl.namespace, "--wait=false")


def test_what_the_model_accepts_is_stored_unchanged(kubectl):
    quantities = [1, 0.5, "0.5", "500m", "1.5Gi", "1e3", "+.5", "1.", "100n", "2E", 0]
    jobs = [
        read_documents("job.yaml", EXAMPLE.read_bytes())[0].value,
        Job.model_validate(job("explicit", {"template": TEMPLATE})).dump(),
        job("a" * 63, framework="not-known-here"),
        job("text", {"command": ["", "é\n"], "env": {"a.b-c": "", "É": "1\n2"}}),
        job("opaque", {"template": {"spec": {"newInKubernetes": [{"x": 0.5}]}, "other": 1}}),
        *(job(f"q{at}", {"resources": {"cpu": cpu}}) for at, cpu in enumerate(quantities)),
    ]
    stored = kubectl(
        "create", "--dry-run=server", "-o", "jsonpath={.spec}{'\\n'}", given=listed(jobs)
    )
    for sent, line in zip(jobs, stored.splitlines(), strict=True):
        Job.model_validate(sent)
        assert json.loads(line) == sent["spec"]


def test_an_empty_field_is_absent_and_a_name_can_be_generated(kubectl):
    sent = job("", {"replicas": None, "env": None}, monitor=None)
    sent["metadata"] = {"generateName": "a" * 57 + "-"}
    stored = json.loads(kubectl("create", "--dry-run=server", "-o", "json", given=sent))
    assert Job.model_validate(stored).spec == Job.model_validate(sent).spec


def test_the_largest_job_stays_within_the_cost_of_the_rules(kubectl):
    roles = {f"role-{at}": {"env": {"A": "1"}} for at in range(32)}
    env = {f"A_FAIRLY_LONG_NAME_{at}": "1" for at in range(10_000)}
    roles["role-0"] = {"env": env, "command": ["word"] * 10_000}
    sent = job("largest", roles=roles, framework="generic")
    Job.model_validate(sent)
    kubectl("create", given=sent)
    kubectl(*merge("largest", {"spec": {"scale": dict.fromkeys(roles, 1)}}))
    kubectl("delete", "pj", "largest", "--wait=false")


def test_what_the_model_refuses_is_refused_with_the_reason(kubectl):
    rule = "is not allowed: use at most 63 lower-case letters, digits and hyphens, begin with"
    cases = [
        (job("1job"), f'"1job" {rule}'),
        (job("a.b"), f'"a.b" {rule}'),
        (job("a" * 64), rule),
        (job("role", roles={"Worker": {}}), '"Worker" is not allowed: use at most 20'),
        (job("no-roles", roles={}), "spec.roles"),
        (job("many-roles", roles={f"r{at}": {} for at in range(33)}), "at most 32"),
        (
            job("variable", {"env": {"A=B": ""}}),
            "an environment variable's name has no spaces and no =",
        ),
        (job("number", {"env": {"A": 1}}), "must be of type string"),
        (job("nul", {"command": ["a\0"]}), "command[0]"),
        (job("low", {"minReplicas": 2}), "replicas is 1, outside 2 to 1; lower it or raise"),
        (job("high", {"replicas": 3, "maxReplicas": 2}), "replicas is 3, outside 3 to 2; raise"),
        (job("zero", {"replicas": 0}), "greater than or equal to 1"),
        (job("policy", {"restartPolicy": "Often"}), '"OnFailure", "Never", "Always", "ExitCode"'),
        (job("quantity", {"resources": {"memory": "4GB"}}), "resources.memory"),
        (job("negative", {"resources": {"cpu": -0.5}}), "resources.cpu"),
    ]
    verdicts = kubectl.verdicts("create", "--dry-run=server", jobs=[sent for sent, _ in cases])
    for sent, reason in cases:
        with pytest.raises((ValidationError, FieldError)):
            Job.model_validate(sent)
        assert reason in (verdicts[sent["metadata"]["name"]] or "accepted")
    unknown = kubectl.refusal("create", "--dry-run=server", given=job("typo", {"replica": 2}))
    assert 'unknown field "spec.roles.worker.replica"' in unknown


# For each field, values of which any may be edited into any other. None leaves the field out.
ROLE_VALUES = {
    "replicas": [None, 2],
    "minReplicas": [None, 1],
    "maxReplicas": [None, 4],
    "spares": [None, 0, 1],
    "processes": [None, 1, 2],
    "command": [None, ["a"], ["a", "b"]],
    "env": [None, {}, {"A": "1"}, {"A": "2"}, {"B": "1"}],
    "workingDir": [None, "", "/a"],
    "image": [None, "a", "b"],
    "resources": [None, {}, {"cpu": 0.5}, {"cpu": "500m"}, {"memory": 0.5}],
    "restartPolicy": [None, "OnFailure", "Never"],
    "template": [None, {}, {"spec": {"a": [1]}}, {"spec": {"b": [1]}}, {"metadata": {"a": [1]}}],
    "mainContainer": [None, "a"],
    "port": [None, 2222],
    "helper": [None, True],
    "knownAs": [None, {"host": "a"}, {"host": "a", "labels": {"b": "c"}}],
}
SPEC_VALUES = {
    "successPolicy": [None, "Leader"],
    "tensorflow": [None, {"dynamicWorkers": True}],
    "mpi": [None, {"implementation": "MPICH"}, {"launcherHasSlots": True}],
    "framework": [None, "pytorch", "generic"],
    "roles": [{"worker": {}}, {"master": {}}, {"master": {}, "worker": {}}],
    "runPolicy": [{"suspend": True}, {"suspend": True, "backoffLimit": 9}],
    "monitor": [None, {"hangTimeoutSeconds": 9}],
    "queue": [None, "a"],
    "priority": [None, 1],
    "priorityClass": [None, "high"],
    "podGroup": [None, "Volcano"],
    "autoscale": [None, True],
    "shards": [None, {"passes": 2}],
    "warmStart": [None, True, False],
    "keepState": [None, "/runs/a"],
}


def edits():
    def having(name, field, value):
        fields = {} if value is None else {field: value}
        if field in SPEC_VALUES:
            return job(name, **fields)
        return job(name, fields | ({"template": TEMPLATE} if field == "mainContainer" else {}))

    for field, values in (ROLE_VALUES | SPEC_VALUES).items():
        for a, old in enumerate(values):
            for b, new in enumerate(values):
                name = f"{field.lower()}-{a}-to-{b}"
                if a != b:
                    yield having(name, field, old), having(name, field, new)


def test_the_server_freezes_exactly_what_the_model_does(kubectl):
    for model, values in [(Role, ROLE_VALUES), (Spec, SPEC_VALUES)]:
        assert {field.alias for field in model.model_fields.values()} == set(values)
    before, after = zip(*edits(), strict=True)
    kubectl("create", "--save-config", given=listed(before))
    verdicts = kubectl.verdicts("apply", "--dry-run=server", jobs=after)
    disputed = {}
    for old, new in zip(before, after, strict=True):
        verdict = verdicts[old["metadata"]["name"]] or "accepted"
        path = Job.model_validate(old).frozen_change(Job.model_validate(new))
        expected = [f".{path[-1]}: Forbidden", "apply --replace"] if path else ["accepted"]
        if not all(words in verdict for words in expected):
            disputed[old["metadata"]["name"]] = verdict
    assert not disputed, json.dumps(disputed, indent=1)


def test_kubectl_scale_works_within_the_range(kubectl):
    kubectl("create", given=job("elastic", ELASTIC))
    kubectl("scale", "pj/elastic", "--replicas=4")
    assert kubectl("get", "pj/elastic", "-o", "jsonpath={.spec.scale.worker}") == "4"
    for size in (0, 5):
        said = kubectl.refusal("scale", "pj/elastic", f"--replicas={size}")
        assert f"{size} is out of range: the role worker can have 1 to 4 replicas" in said
    assert "no role ps" in kubectl.refusal(*merge("elastic", {"spec": {"scale": {"ps": 1}}}))
    # The entry of 4 is now out of range.
    kubectl(*merge("elastic", {"spec": {"roles": {"worker": {"maxReplicas": 3}}}}))
    kubectl(*merge("elastic", {"spec": {"autoscale": True}}))
    assert "autoscale: true" in kubectl.refusal("scale", "pj/elastic", "--replicas=1")
    kubectl("scale", "pj/elastic", "--replicas=2")


def test_a_role_without_a_range_keeps_its_size(kubectl):
    kubectl("create", given=job("fixed", roles={"master": {}, "worker": {"replicas": 2}}))
    assert "can have 2 to 2" in kubectl.refusal("scale", "pj/fixed", "--replicas=1")
    kubectl(*merge("fixed", {"spec": {"scale": {"master": 1, "worker": 2}}}))
    kubectl(*merge("fixed", {"spec": {"roles": {"worker": {"replicas": 3}}}}))


def test_status_comes_back_whole_and_kubectl_reads_it(kubectl):
    members = {"worker": "0-1,3"}
    status = Status.load({"phase": "Succeeded", "message": "all done", "round": 7, "replicas": 3})
    written = status.dump() | {"observedGeneration": 99, "selector": "a=b", "workers": 2}
    written |= Status(
        **vars(status)
        | {
            "conditions": (Condition("Succeeded", "True", "Completed", "", 1.5),),
            "start_time": 1_700_000_000.123456,
            "roles": {"worker": RoleStatus(desired=3)},
            "incident": Incident("failure", "Error", "", role="worker", rank=0, exit_code=1),
            "grant": Grant({"worker": 3}, {"worker-0": ("0", "1")}),
            "group": Group(members, 4, 29500, 2.0, ending=Ending(3.0, "Error", "", 0.25)),
        }
    ).dump()
    newer = copy.deepcopy(written) | {"phase": "Dreaming"}
    for part in ("counts", "incident", "group", "ledger"):
        newer[part]["later"] = {"a": [1]}
    for part in (newer, newer["conditions"][0], newer["roles"]["worker"]):
        part["later"] = {"a": [1]}
    kubectl("create", given=job("ended", framework="generic"))

    def store(value, *flags):
        patch = json.dumps([{"op": "add", "path": "/status", "value": value}])
        words = "patch", "pj/ended", "--subresource=status", "--type=json", "-p", patch
        return json.loads(kubectl(*words, "-o", "json", *flags))["status"]

    assert store(newer, "--dry-run=server") == newer
    assert store(written) == written
    kubectl("wait", "pj/ended", "--for=condition=Succeeded", "--timeout=10s")
    header, row = (line.split() for line in kubectl("get", "pj/ended").splitlines())
    assert header == ["NAME", "PHASE", "REPLICAS", "ROUND", "FAILURES", "AGE", "MESSAGE"]
    assert (row[1], row[3], row[4], row[6:]) == ("Succeeded", "7", "0", ["all", "done"])
    wide = kubectl("get", "pj/ended", "-o", "wide", "--no-headers").split()
    assert wide[5:8] == ["0", "0", "generic"]


def test_kubectl_explains_every_field(kubectl):
    def undescribed(schema, path):
        for key in ("items", "additionalProperties"):
            yield from undescribed(schema[key], path) if key in schema else ()
        for name, field in schema.get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undescribed(field, f"{path}.{name}")

    fields = crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert [path for top in ("spec", "status") for path in undescribed(fields[top], top)] == []
    assert "failures are retried" in kubectl("explain", "pj.spec.runPolicy.backoffLimit")
    explained = kubectl("explain", "pj.spec.runPolicy.gracePeriodSeconds")
    assert "The default is 30." in " ".join(explained.split())
