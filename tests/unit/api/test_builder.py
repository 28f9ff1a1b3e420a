"""The public builder."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from foreign_jobs import converted, sizes

from paceline import JobBuilder
from paceline.api import builder
from paceline.api.documents import read_documents
from paceline.api.overlay import host_of
from paceline.api.status import Status
from paceline.formats import read_bundle
from paceline.frameworks import FRAMEWORKS

MANUAL = Path(__file__).parents[3] / "docs/reference/python.md"
_, PAGE = MANUAL.read_text().split("\n## The job builder\n")
PADDLE = JobBuilder("job", namespace="team", framework="paddle").role("ps").role("worker")


def job_of(text):
    ((job, _),) = read_bundle(read_documents("job.yaml", text.encode())).jobs
    return job


def test_the_manuals_example_prints_a_valid_job(capsys):
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    worker = job_of(capsys.readouterr().out).spec.roles["worker"]
    assert (sizes(worker), worker.command) == ((1, 4, 4), ["python", "train.py", "--epochs", "30"])


def test_the_manual_describes_the_whole_surface():
    public = {name for name in dir(JobBuilder) if not name.startswith("_")}
    assert set(re.findall(r"^\| `([a-z_]+)", PAGE, re.MULTILINE)) == public


def test_it_knows_every_framework():
    assert set(get_args(builder.Framework)) == set(FRAMEWORKS)


def test_importing_the_package_imports_nothing_else():
    code = "import sys, paceline; print([m for m in sys.modules if m.startswith('paceline.')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
    with pytest.raises(ImportError):
        from paceline import Builder  # noqa: F401


def test_a_job_has_one_worker_until_it_is_given_roles():
    spec = converted(JobBuilder("job").build())
    assert (list(spec.roles), spec.run_policy.suspend) == (["worker"], False)
    assert list(JobBuilder("job").role("master").build()["spec"]["roles"]) == ["master"]


def test_a_role_keeps_what_a_later_call_does_not_mention():
    built = JobBuilder("job", framework="generic")
    built = built.role("ps", replicas=2, restart_policy="Never", annotations={"a": "1"})
    built = built.role("ps", host_name="server", annotations={"b": "2"})
    job = job_of(built.role("worker", processes=4).parallelism(3).to_yaml())
    ps, worker = job.spec.roles.values()
    assert (ps.replicas, ps.restart_policy) == (2, "Never")
    assert ps.pod.metadata.annotations == {"a": "1", "b": "2"}
    assert host_of(job, ("ps", 1)) == ("server-1", "")
    assert (worker.replicas, worker.processes, worker.restart_policy) == (3, 4, "OnFailure")


def test_settings_reach_later_roles_and_give_way_to_a_roles_own():
    built = JobBuilder("job").role("master").image("own", role="master").image("common")
    built = built.request("cpu", 2, role="master").request("cpu", "500m").request("memory", "1Gi")
    built = built.node_selector("zone", "a").priority_class("high").env("LR", "0.1").role("worker")
    master, worker = converted(built.build()).roles.values()
    assert (master.image, master.resources) == ("own", {"cpu": 2, "memory": "1Gi"})
    assert (worker.image, worker.resources) == ("common", {"cpu": "500m", "memory": "1Gi"})
    for role in (master, worker):
        assert role.template["spec"] == {"nodeSelector": {"zone": "a"}, "priorityClassName": "high"}
        assert role.env == {"LR": "0.1"}


def test_args_follow_the_command_or_else_the_entrypoint():
    built = PADDLE.args("old").args("no", "$$").command("serve", "-v", role="ps")
    ps, worker = job_of(built.to_yaml()).spec.roles.values()
    assert ps.command == ["serve", "-v", "no", "$$"]
    assert (worker.command, worker.pod.spec.containers[0].args) == (None, ["no", "$$$$"])


def test_the_jobs_own_fields():
    built = PADDLE.label("a", "1").label("b", "2").queue("night").suspend()
    job = job_of(built.to_yaml())
    assert (job.namespace, job.metadata.labels) == ("team", {"a": "1", "b": "2"})
    assert (job.spec.queue, job.spec.run_policy.suspend) == ("night", True)
    assert not converted(built.suspend(False).build()).run_policy.suspend


def test_uid_and_status_read_as_a_servers_and_do_not_change_the_job():
    built = PADDLE.uid("u-1").active("worker", 2).condition("Running").condition("Admitted")
    manifest = built.condition("Running", False, reason="Lost", message="a node").build()
    status = Status.load(manifest["status"])
    assert (manifest["metadata"]["uid"], status.roles["worker"].active) == ("u-1", 2)
    assert [(c.type, c.status, c.reason, c.message) for c in status.conditions] == [
        ("Running", "False", "Lost", "a node"),
        ("Admitted", "True", "Admitted", ""),
    ]
    assert job_of(built.to_yaml()) == job_of(PADDLE.to_yaml())


def test_nothing_changes_a_builder():
    notes = {"a": "1"}
    built = PADDLE.role("ps", annotations=notes).command("train").condition("Running")
    before = built.to_yaml()
    notes["a"] = "2"
    built.label("a", "b").parallelism(9).role("ps", annotations=notes)
    manifest = built.build()
    manifest["metadata"].clear()
    manifest["spec"]["roles"]["ps"]["command"].clear()
    manifest["status"]["conditions"][0].clear()
    assert built.to_yaml() == before
    assert len({built, built.clone(), pickle.loads(pickle.dumps(built)), PADDLE}) == 2


def test_it_says_whether_it_is_elastic_and_how_many_gpus_it_needs():
    assert (PADDLE.is_elastic, PADDLE.gpus) == (False, 0)
    assert not PADDLE.role("worker", replicas=2, min_replicas=2, max_replicas=2).is_elastic
    built = PADDLE.role("worker", replicas=3, max_replicas=8).request("cpu", 5)
    built = built.request("nvidia.com/gpu", "2", role="worker").request("amd.com/gpu", 1, role="ps")
    assert (built.is_elastic, built.gpus) == (True, 7)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: JobBuilder("My_Job"), "metadata.name: .* lower-case"),
        (lambda: JobBuilder("job", framework="torch"), "framework: 'torch' .* pytorch"),
        (lambda: PADDLE.parallelism(0), "worker.replicas: must be at least 1"),
        (lambda: PADDLE.role("ps", max_replicas=4).role("ps", replicas=5), "outside 5 to 4"),
        (lambda: PADDLE.role("ps", restart_policy="never"), "did you mean Never"),
        (lambda: PADDLE.request("gpu", 1), "did you mean nvidia.com/gpu"),
        (lambda: PADDLE.request("memory", "4 GB"), "not a quantity"),
        (lambda: PADDLE.image("x", role="wroker"), r"call \.role\('wroker'\) first"),
        (lambda: PADDLE.args(["a", "b"]), r"args: takes text, .* unpack it with \*"),
        (lambda: PADDLE.node_selector("spot", True), "node_selector: takes text, not True"),
        (lambda: PADDLE.env("N", 3), "env.N: must be text"),
        (lambda: PADDLE.active("ps", -1), "active: .* not -1"),
        (lambda: PADDLE.condition("Done"), "condition: 'Done' .* Succeeded"),
        (lambda: PADDLE.condition("Failed", "False"), "True or False, not 'False'"),
    ],
)
def test_the_call_that_is_wrong_says_why(call, said):
    with pytest.raises(ValueError, match=said):
        call()
