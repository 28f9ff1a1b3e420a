import json

import pytest

from harness import manifest
from paceline.api.manifest import Job
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults, role_policy_of, tensorflow
from paceline.frameworks.contract import POD_TRAITS, Peer, ReplicaContext

DYNAMIC = {"tensorflow": {"dynamicWorkers": True}}
ALL_WORKERS = {"successPolicy": "AllWorkers"}


def settled(roles, spec=None):
    """`roles` gives each role's size, or its fields."""
    roles = {
        name: {"command": ["true"]} | (role if isinstance(role, dict) else {"replicas": role})
        for name, role in roles.items()
    }
    spec = {"roles": roles, **(spec or {})}
    return apply_defaults(Job.model_validate(manifest(framework="tensorflow", spec=spec)))


def variables(roles, me, spec=None, peers=None):
    peers = peers or [
        Peer(role, index, f"{role}{index}", 2222) for role in roles for index in range(roles[role])
    ]
    context = ReplicaContext(
        settled(roles, spec)[0], "uid", *me, 1, "host", 1, {}, POD_TRAITS, peers=peers
    )
    return {
        name: text.format() for name, text in tensorflow.build_env(context)["variables"].items()
    }


def config(*arguments, **options):
    return json.loads(variables(*arguments, **options)["TF_CONFIG"])


def test_every_task_knows_the_whole_cluster():
    assert config({"chief": 1, "worker": 2, "ps": 1, "evaluator": 1}, ("worker", 1)) == {
        "cluster": {
            "chief": ["chief0:2222"],
            "worker": ["worker0:2222", "worker1:2222"],
            "ps": ["ps0:2222"],
            "evaluator": ["evaluator0:2222"],
        },
        "task": {"type": "worker", "index": 1},
        "environment": "cloud",
    }


def test_a_job_of_one_replica_is_not_distributed():
    assert "TF_CONFIG" not in variables({"worker": 1}, ("worker", 0))


def test_tasks_are_numbered_without_holes():
    peers = [Peer("worker", 0, "fd00::1", 7), Peer("worker", 2, "fd00::2", 8)]
    found = config({"worker": 2}, ("worker", 2), peers=peers)
    assert found["cluster"] == {"worker": ["[fd00::1]:7", "[fd00::2]:8"]}
    assert found["task"]["index"] == 1


@pytest.mark.parametrize(
    ("me", "cluster"),
    [
        (("worker", 1), {"ps": ["ps0:2222", "ps1:2222"], "worker": {"1": "worker1:2222"}}),
        (("chief", 0), {"ps": ["ps0:2222", "ps1:2222"], "chief": ["chief0:2222"]}),
        (("ps", 0), {"ps": ["ps0:2222"]}),
        (("ps", 1), {"ps": {"1": "ps1:2222"}}),
    ],
)
def test_with_dynamic_workers_a_task_knows_only_the_servers_and_itself(me, cluster):
    found = config({"chief": 1, "worker": 2, "ps": 2}, me, DYNAMIC)
    assert (found["cluster"], found["task"]) == (cluster, {"type": me[0], "index": me[1]})


@pytest.mark.parametrize(
    ("others", "spec", "role_policy"),
    [
        ({}, None, RolePolicy(must_succeed="first")),
        ({}, ALL_WORKERS, RolePolicy()),
        ({"master": 1}, None, RolePolicy(must_succeed="none")),
        ({"ps": 1}, None, RolePolicy(restarts_alone=True, must_succeed="first", stable_name=True)),
        (
            {"ps": 1, "chief": 1},
            None,
            RolePolicy(restarts_alone=True, must_succeed="none", is_server=True, stable_name=True),
        ),
        (
            {"ps": 1},
            DYNAMIC | ALL_WORKERS,
            RolePolicy(restarts_alone=True, dynamic=True, optional=True),
        ),
    ],
)
def test_how_workers_take_part(others, spec, role_policy):
    job, warnings = settled({"worker": 2, **others}, spec)
    assert (role_policy_of(job, "worker"), warnings) == (role_policy, [])


@pytest.mark.parametrize(
    ("roles", "spec", "path", "words"),
    [
        ({"chief": 1, "master": 1}, None, "roles.master", "older name"),
        ({"chief": 2}, None, "roles.chief.replicas", "only one chief"),
        ({"ps": 1}, None, "roles", "no role trains"),
        ({"launcher": 1}, None, "roles.launcher", "has only chief, master, worker, ps"),
        ({"chief": 1}, DYNAMIC, "tensorflow.dynamicWorkers", "no worker role"),
        ({"chief": 1}, ALL_WORKERS, "successPolicy", "no worker role"),
        ({"worker": {"processes": 2}}, None, "roles.worker.processes", "one process"),
        ({"worker": 1, "ps": {"maxReplicas": 2}}, None, "roles.ps.maxReplicas", "only workers"),
    ],
)
def test_what_cannot_work_is_refused(roles, spec, path, words):
    with pytest.raises(FieldError, match=words) as error:
        settled(roles, spec)
    assert error.value.path == ("spec", *path.split("."))


@pytest.mark.parametrize(
    ("roles", "spec", "words"),
    [
        ({"worker": 2}, DYNAMIC, "trains alone"),
        ({"chief": 1, "worker": 1, "ps": 1}, ALL_WORKERS, "never end"),
        ({"worker": 1, "evaluator": 2}, None, "more than one evaluator"),
    ],
)
def test_what_is_unlikely_to_work_gets_a_warning(roles, spec, words):
    (warning,) = settled(roles, spec)[1]
    assert words in str(warning)
