"""Flyte's tasks, field by field."""

import json
import sys

import pytest
from click.testing import CliRunner
from foreign_jobs import converted, read, sizes, warnings

from paceline.api.overlay import pod_of
from paceline.cli.commands.apply import apply, convert, validate
from paceline.cli.commands.run import run
from paceline.errors import InputError

LINE = ["python", "train.py"]
TWO = {"replicas": 2}
# The type, the role's field, and our name for the role.
ROLES = [
    ("pytorch", "masterReplicas", "master"),
    ("pytorch", "workerReplicas", "worker"),
    *(("tensorflow", f"{name}Replicas", name) for name in ("chief", "ps", "worker", "evaluator")),
    ("mpi", "launcherReplicas", "launcher"),
    ("mpi", "workerReplicas", "worker"),
]
TYPES = ("pytorch", "tensorflow", "mpi")


def task(kind="pytorch", version=1, container=None, outer=None, **custom):
    return {
        "id": {"name": "flows.train_model"},
        "type": kind,
        "taskTypeVersion": version,
        "container": {"image": "base:1", "args": LINE, **(container or {})},
        "custom": {"workerReplicas": TWO} | custom if version else custom,
        **(outer or {}),
    }


def resources(field="requests", **amounts):
    return {field: [{"name": name, "value": value} for name, value in amounts.items()]}


def pod(document, role="worker"):
    return pod_of(read(document).jobs[0][0], role)


def counts(document):
    return {name: role.replicas for name, role in converted(document).roles.items()}


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PACELINE_CONTEXT", raising=False)
    monkeypatch.setenv("PACELINE_HOME", str(tmp_path / "home"))

    def call(command, content, *flags, name="task.json"):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / name).write_bytes(data)
        return CliRunner().invoke(command, ["-f", name, *flags], catch_exceptions=False)

    return call


@pytest.fixture
def printed(cli):
    def job(content, *flags):
        return json.loads(cli(convert, content, "-o", "json", *flags).stdout)["items"][0]

    return job


def command_of(job, role="worker"):
    return pod(job, role).command


@pytest.mark.parametrize(("kind", "field", "role"), ROLES)
@pytest.mark.parametrize("in_common", [False, True])
def test_a_role_overrides_the_tasks_container(kind, field, role, in_common):
    size = 3 if role in ("worker", "ps") else 1
    own = {"replicas": size, "image": "own:2", "resources": resources(MEMORY="1Gi")}
    own["restartPolicy"] = "RESTART_POLICY_ON_FAILURE"
    given = {"replicas": 9, "image": "old:0", "common": own} if in_common else own
    document = task(kind, container={"resources": resources(CPU="2")}, **{field: given})
    spec, found = converted(document), pod(document, role)
    assert (spec.framework, spec.roles[role].replicas) == (kind, size)
    assert spec.roles[role].restart_policy == "OnFailure"
    assert (found.main.name, found.main.image) == (kind, "own:2")
    assert found.resources == {"memory": 2**30}
    assert warnings(document) == []


@pytest.mark.parametrize(("kind", "field", "role"), ROLES)
def test_a_role_that_says_nothing_has_the_tasks_container(kind, field, role):
    given = {field: {"replicas": 1, "resources": {}}}
    document = task(kind, container={"resources": resources(CPU="2")}, **given)
    assert (pod(document, role).main.image, pod(document, role).resources) == ("base:1", {"cpu": 2})
    assert converted(document).roles[role].restart_policy == "Never"


@pytest.mark.parametrize(
    ("number", "name", "ours"),
    [(0, "NEVER", "Never"), (1, "ON_FAILURE", "OnFailure"), (2, "ALWAYS", "Always")],
)
def test_restart_policies_by_name_and_by_number(number, name, ours):
    for given in (number, str(number), f"RESTART_POLICY_{name}", f"restart_policy_{name.lower()}"):
        spec = converted(task(workerReplicas=TWO | {"restartPolicy": given}))
        assert spec.roles["worker"].restart_policy == ours


@pytest.mark.parametrize(("number", "ours"), list(enumerate(["None", "Running", "All"])))
def test_clean_pod_policies_by_name_and_by_number(number, ours):
    for given in (number, f"CLEANPOD_POLICY_{ours.upper()}"):
        spec = converted(task(runPolicy={"cleanPodPolicy": given}))
        assert spec.run_policy.clean_pod_policy == ours


@pytest.mark.parametrize("kind", TYPES)
def test_the_run_policy_counts_unless_a_number_is_zero(kind):
    given = {"ttlSecondsAfterFinished": 5, "activeDeadlineSeconds": 60, "backoffLimit": 4}
    assert given.items() <= converted(task(kind, runPolicy=given)).run_policy.dump().items()
    unset = converted(task(kind, runPolicy=dict.fromkeys(given, 0))).run_policy
    assert (unset.ttl_seconds_after_finished, unset.active_deadline_seconds) == (None, None)
    assert (unset.backoff_limit, unset.clean_pod_policy) == (-1, "None")


def test_resources_by_name_and_by_number():
    wanted = {"cpu": "1", "nvidia.com/gpu": "2", "memory": "3", "ephemeral-storage": "4"}
    for names in (
        ["CPU", "GPU", "MEMORY", "EPHEMERAL_STORAGE"],
        [1, 2, 3, 5],
        [1, 2, 3, "STORAGE"],
    ):
        entries = [{"name": name, "value": str(at)} for at, name in enumerate(names, 1)]
        found = pod(task(container={"resources": {"requests": entries}})).main.resources
        assert (found.requests, found.limits) == (wanted, {"nvidia.com/gpu": "2"})
    limited = task(container={"resources": resources("limits", CPU="500m")})
    assert pod(limited).main.resources.limits == {"cpu": "500m"}


def test_there_is_one_master_and_one_launcher():
    assert counts(task(workerReplicas={})) == {"master": 1}
    for kind, role in [("pytorch", "master"), ("mpi", "launcher")]:
        document = task(kind, **{f"{role}Replicas": TWO})
        assert counts(document) == {role: 1, "worker": 2}
        assert warnings(document) == [
            f"custom.{role}Replicas.replicas: changes nothing: a job has one {role}"
        ]


@pytest.mark.parametrize("version", [0, 1])
def test_an_elastic_task_has_a_range_of_workers_and_no_master(version):
    config = {"minReplicas": 1, "maxReplicas": 4, "nprocPerNode": 3, "maxRestarts": 5}
    size = {} if version else {"workers": 2}
    line = {"args": ["torchrun", "train.py"]}
    spec = converted(task(version=version, container=line, elasticConfig=config, **size))
    ((name, role),) = spec.roles.items()
    assert (name, sizes(role), role.processes) == ("worker", (1, 2, 4), 3)
    assert (role.restart_policy, spec.run_policy.backoff_limit) == ("OnFailure", 5)


def test_an_elastic_task_without_a_count_or_restarts_takes_them_from_elsewhere():
    config = {"minReplicas": 2, "maxReplicas": 3, "maxRestarts": 0}
    spec = converted(task(workerReplicas={}, elasticConfig=config, runPolicy={"backoffLimit": 4}))
    assert (sizes(spec.roles["worker"]), spec.run_policy.backoff_limit) == ((2, 2, 3), 4)


@pytest.mark.parametrize(("given", "used"), [("", "c10d"), ("static", "static"), ("etcd", "c10d")])
def test_the_rendezvous_backend_reaches_the_tasks_own_agent(given, used):
    document = task(elasticConfig={"rdzvBackend": given})
    env = converted(document).roles["worker"].known_as.env
    assert env["PET_RDZV_BACKEND"] == used
    assert env["PET_RDZV_ENDPOINT"] == "$(MASTER_ADDR):$(MASTER_PORT)"
    told = ["custom.elasticConfig.rdzvBackend: no etcd server" in w for w in warnings(document)]
    assert told == [True] * (given == "etcd")


def test_version_0_has_plain_counts():
    assert counts(task("pytorch", 0, workers=3)) == {"master": 1, "worker": 3}
    given = {"workers": 3, "psReplicas": 2, "chiefReplicas": 1, "evaluatorReplicas": 1}
    assert counts(task("tensorflow", 0, **given)) == {
        "chief": 1,
        "ps": 2,
        "worker": 3,
        "evaluator": 1,
    }
    assert counts(task("tensorflow", 0, workers=1)) == {"worker": 1}
    document = task("mpi", 0, numWorkers=3, numLauncherReplicas=1)
    del document["taskTypeVersion"]
    assert counts(document) == {"launcher": 1, "worker": 3}


def test_slots_count_in_both_versions():
    for document in (task("mpi", slots=4), task("mpi", 0, numWorkers=2, slots=4)):
        assert converted(document).roles["worker"].processes == 4
    assert converted(task("mpi")).roles["worker"].processes == 1


def test_an_mpi_roles_command_replaces_the_arguments():
    line = {"command": ["env"], "args": ["mpirun", "a.out"]}
    assert pod(task("mpi", container=line), "launcher").command == ["env", "mpirun", "a.out"]
    assert pod(task("mpi", container=line)).command == []
    own = {"launcherReplicas": {"command": ["mpirun", "b.out"]}}
    document = task("mpi", container=line, workerReplicas=TWO | {"command": ["sshd"]}, **own)
    assert pod(document, "launcher").command == ["env", "mpirun", "b.out"]
    assert pod(document).command == ["env", "sshd"]
    config = {"config": {"worker_spec_command": "/usr/sbin/sshd -De"}}
    assert pod(task("mpi", 0, line, config, numWorkers=1)).command == ["/usr/sbin/sshd", "-De"]


def test_the_container_and_what_is_added_to_it():
    container = {"env": [{"key": "RATE", "value": "0.1"}], "ports": [{"containerPort": 80}]}
    outer = {
        "securityContext": {"run_as": {"k8s_service_account": "trainer"}},
        "extendedResources": {"sharedMemory": {"sizeLimit": "2Gi"}},
    }
    found = pod(task(container=container, outer=outer))
    assert (found.main.env[0].name, found.main.env[0].value) == ("RATE", "0.1")
    assert (found.command, found.main.ports) == (LINE, [{"containerPort": 80}])
    assert found.template.spec.serviceAccountName == "trainer"
    assert found.template.spec.volumes[0].empty_dir == {"medium": "Memory", "sizeLimit": "2Gi"}
    assert found.main.volume_mounts[0].mount_path == "/dev/shm"


def in_pod(*containers, primary="primary"):
    spec = {"containers": list(containers), "nodeSelector": {"pool": "a"}}
    outer = {"k8sPod": {"podSpec": spec, "metadata": {"labels": {"team": "b"}}}, "container": None}
    return task(outer=outer | {"config": {"primary_container_name": primary}})


def test_a_whole_pod_runs_its_primary_container():
    found = pod(in_pod({"name": "proxy", "args": ["serve"]}, {"name": "primary", "args": LINE}))
    assert (found.main_at, found.command, found.guessed) == (1, LINE, False)
    assert found.template.spec.containers[0].args == ["serve"]
    assert found.template.spec.nodeSelector == {"pool": "a"}
    assert found.template.metadata.labels == {"team": "b"}


def test_the_id_gives_the_name_and_flytes_variables():
    given = {"name": "Flöws.train_model", "project": "p", "domain": "{{ registration.domain }}"}
    labelled = {"metadata": {"labels": {"team": "b"}}}
    ((job, _),) = read(task(outer={"id": given, "metadata": labelled})).jobs
    assert (job.name, job.metadata.labels) == ("flows-train-model", {"team": "b"})
    assert {
        "FLYTE_INTERNAL_TASK_NAME": "Flöws.train_model",
        "FLYTE_INTERNAL_EXECUTION_PROJECT": "p",
        "FLYTE_INTERNAL_TASK_DOMAIN": "",
        "FLYTE_INTERNAL_EXECUTION_ID": "$(PACELINE_JOB)",
        "FLYTE_ATTEMPT_NUMBER": "0",
        "FLYTE_FAIL_ON_ERROR": "true",
    }.items() <= job.spec.roles["master"].known_as.env.items()
    ((job, _),) = read(task(outer={"id": {"name": "package." * 20 + "train"}})).jobs
    assert job.name.endswith("package-train") and len(job.name) <= 44


def test_the_tasks_timeout_and_retries():
    outer = {"metadata": {"timeout": "90s", "retries": {"retries": 2}}}
    spec = converted(task(outer=outer, runPolicy={"activeDeadlineSeconds": 100}))
    assert (spec.run_policy.active_deadline_seconds, spec.run_policy.backoff_limit) == (90, 2)
    assert {role.restart_policy for role in spec.roles.values()} == {"OnFailure"}
    policy = {"activeDeadlineSeconds": 10, "backoffLimit": 1}
    spec = converted(task(outer=outer, runPolicy=policy, workerReplicas=TWO | {"restartPolicy": 1}))
    assert (spec.run_policy.active_deadline_seconds, spec.run_policy.backoff_limit) == (10, 5)


def test_what_changes_nothing_draws_a_warning():
    outer = {"metadata": {"discoverable": True}, "securityContext": {"secrets": [{"key": "k"}]}}
    assert warnings(task(outer=outer, masterReplicas={"imag": "a"})) == [
        "metadata.discoverable: changes nothing: no result is cached",
        "securityContext.secrets: changes nothing: mount the Secret in k8sPod",
        "custom.masterReplicas.imag: unknown field, which changes nothing; did you mean image?",
    ]


def test_every_spelling_and_wrapping_gives_the_same_job():
    clean = task(runPolicy={"backoffLimit": 4})
    typed = {key: clean[key] for key in ("id", "type", "container")} | {"task_type_version": "1"}
    typed["custom"] = {"worker_replicas": {"Replicas": "2", "image": None}, "master_replicas": None}
    typed["custom"]["RunPolicy"] = {"backoff_limit": 4.0}
    served = {"id": clean["id"], "closure": {"compiledTask": {"template": clean}}}
    for document in (typed, {"template": clean}, served):
        assert converted(document) == converted(clean)
        assert warnings(document) == []


@pytest.mark.parametrize(
    ("document", "field", "problem"),
    [
        (task("spark"), "type", "'spark' is not supported; use pytorch, tensorflow, mpi"),
        (task("python-task"), "type", "nnodes=1"),
        (task(version=2), "taskTypeVersion", "must be 0 or 1, not 2"),
        (task(version=0, workerReplicas=TWO), "custom.workerReplicas", "taskTypeVersion 1"),
        (task(workers=2), "custom.workers", "belongs to taskTypeVersion 0"),
        (task("mpi", workerReplicas={}), "custom.workerReplicas.replicas", "needs workers"),
        (task("tensorflow", 0, psReplicas=1), "custom.workers", "needs workers"),
        (task("mpi", slots=2000), "custom.slots", "at most 1024, not 2000"),
        (task(workerReplicas={"replicas": 1.5}), "custom.workerReplicas.replicas", "not 1.5"),
        (task(run_policy={"backoff_limit": -1}), "custom.run_policy.backoff_limit", "not -1"),
        (task(worker_replicas=TWO), "custom.worker_replicas", "given twice"),
        (
            task(masterReplicas={"restartPolicy": 3}),
            "custom.masterReplicas.restartPolicy",
            "RESTART_POLICY_ALWAYS (2), not '3'",
        ),
        (
            task(elasticConfig={"minReplicas": 3, "maxReplicas": 2}),
            "custom.elasticConfig.minReplicas",
            "is 3, above maxReplicas",
        ),
        (
            task(masterReplicas={"resources": resources(CPU="two")}),
            "custom.masterReplicas.resources.requests[0].value",
            "'two' is not a quantity",
        ),
        (
            task(container={"resources": resources(UNKNOWN="1")}),
            "container.resources.requests[0].name",
            "must name a resource",
        ),
        (
            task(container={"dataConfig": {"enabled": True}}),
            "container.dataConfig.enabled",
            "mount a volume",
        ),
        (in_pod({"name": "a"}), "k8sPod.podSpec.containers", "the primary container"),
        (
            in_pod({"name": "primary"}, {"name": "pytorch"}),
            "k8sPod.podSpec.containers[1].name",
            "rename this container",
        ),
        (in_pod({"args": "a b"}), "k8sPod.podSpec.containers[0].args", "must be a list"),
    ],
)
def test_an_error_names_the_line_the_field_and_the_cause(document, field, problem):
    with pytest.raises(InputError, match=r"^job\.yaml:\d+: ") as caught:
        read(document)
    assert f": {field}: " in str(caught.value) and problem in str(caught.value)


WITH_HOLES = task(
    container={"args": ["echo", "{{ .Input }}", "{{.inputs.rate}}/{{$outputPrefix}}"]}
)
FILLED = ["input=a b", "inputs.rate={{.input}}", "OUTPUTPREFIX="]
FLAGS = [word for each in FILLED for word in ("--placeholder", each)]


def test_placeholders_are_filled_once_and_in_any_case(printed):
    job = printed(WITH_HOLES, *FLAGS)
    assert command_of(job) == ["echo", "a b", "{{.input}}/"]
    assert job["metadata"]["annotations"] == {}


@pytest.mark.parametrize("command", [run, apply])
def test_a_task_with_a_placeholder_left_does_not_run_even_once_converted(cli, printed, command):
    with pytest.raises(InputError) as caught:
        cli(command, WITH_HOLES, *FLAGS[2:])
    problem = "{{.Input}} is not filled; pass --placeholder Input=VALUE"
    assert str(caught.value) == f"task.json:1: container.args[1]: {problem}"
    with pytest.raises(InputError, match="Input=VALUE"):
        cli(command, printed(WITH_HOLES))


def test_placeholders_that_are_left_can_be_filled_later(cli, printed):
    for command in (validate, convert):
        assert "{{.Input}} is not filled" in cli(command, WITH_HOLES).stderr
    assert printed(printed(WITH_HOLES, *FLAGS[:2]), *FLAGS[2:]) == printed(WITH_HOLES, *FLAGS)
    with pytest.raises(InputError, match="--placeholder input: write NAME=VALUE"):
        cli(convert, WITH_HOLES, "--placeholder", "input")


@pytest.mark.parametrize(
    ("message", "flags", "framework", "role"),
    [
        ({"workerReplicas": TWO, "masterReplicas": {}}, [], "pytorch", "worker"),
        ({"workers": 2, "ps_replicas": 1}, [], "tensorflow", "ps"),
        ({"numWorkers": 2}, [], "mpi", "launcher"),
        ({"worker_replicas": TWO}, ["--task-type", "mpi"], "mpi", "launcher"),
    ],
)
def test_a_bare_message_takes_the_rest_from_flags(printed, message, flags, framework, role):
    flags = [*flags, "--command", "train {{.input}}", "--image", "mine:1", *FLAGS]
    job = printed(message, *flags)
    assert (job["metadata"]["name"], job["spec"]["framework"]) == ("task", framework)
    assert counts(job)["worker"] == 2
    assert command_of(job, role) == ["train", "a b"]
    assert job["spec"]["roles"][role]["image"] == "mine:1"


def test_a_bare_message_says_what_it_lacks(cli):
    with pytest.raises(InputError, match=r"pass --task-type pytorch or tensorflow$"):
        cli(convert, {"workers": 2})
    with pytest.raises(InputError, match="--command"):
        cli(validate, {"workers": 2}, "--task-type", "pytorch")
    with pytest.raises(InputError, match=r"^task\.json:1: slots: must be a whole number"):
        cli(convert, {"numWorkers": 2, "slots": "many"})
    with pytest.raises(InputError, match="launcherReplicas: has no command; pass one"):
        cli(convert, {"workerReplicas": TWO, "slots": 2})


@pytest.mark.parametrize("name", ["task.pb", "task"])
def test_binary_without_flyteidl_names_the_extra(cli, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "flyteidl", None)
    with pytest.raises(InputError, match=r"pip install 'paceline\[flyte\]'"):
        cli(convert, b"\n\x02\x08\x01\x12\x03mpi", name=name)
