import shlex

import pytest

from harness import manifest
from paceline.api.manifest import Job
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults, paddle, role_policy_of
from paceline.frameworks.contract import POD_TRAITS, Peer, ReplicaContext
from paceline.protocol.environment import environment, rank_facts

LAUNCH = "python -m paddle.distributed.launch"


def job_of(line="python a.py", roles=("worker",), spec=None, **role):
    document = manifest(framework="paddle", spec=spec, command=shlex.split(line), **role)
    document["spec"]["roles"] = dict.fromkeys(roles, document["spec"]["roles"]["worker"])
    return Job.model_validate(document)


def with_servers(line="python a.py", **options):
    return job_of(line, ("ps", "worker"), **options)


def worker(index, address=None, **attempt):
    return Peer("worker", index, address or f"10.0.1.{index}", 7000 + index, **attempt)


def variables(job, peers, at, local_rank=0, env=None):
    """What a rank of `peers[at]` finds in its environment."""
    me, processes, env = peers[at], job.spec.roles["worker"].processes, env or {}
    context = ReplicaContext(
        job, "uid", me.role, me.index, 1, peers[0].address, 99, env, POD_TRAITS, peers=peers
    )
    place = {"first_rank": at * processes, "world_size": len(peers) * processes}
    place |= {"group_rank": at, "group_size": len(peers)}
    known = rank_facts(place, processes, processes, local_rank)
    order = {"wiring": paddle.build_env(context)}
    return environment(env, order, known, {"scratch": ""}, python=True)


SERVERS = [Peer("ps", 0, "10.0.0.1", 7164), Peer("ps", 1, "10.0.0.2", 7165)]


def test_a_collective_replica_gets_a_paddlejobs_variables_and_a_scripts():
    expected = {
        "PADDLE_JOB_ID": "job",
        "PADDLE_NNODES": "2",
        "PADDLE_MASTER": "10.0.1.0:99",
        "POD_IP": "10.0.1.1",
        "PADDLE_TRAINER_ID": "1",
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": "10.0.1.0:7000,10.0.1.1:7001",
        "PADDLE_CURRENT_ENDPOINT": "10.0.1.1:7001",
    }
    found = variables(job_of(), [worker(0), worker(1)], 1)
    assert {name: found.get(name) for name in expected} == expected
    assert "DISTRIBUTED_TRAINER_ENDPOINTS" not in found


def test_each_rank_has_its_own_place_among_the_endpoints():
    job, peers = job_of(processes=3), [worker(0, "127.0.0.1"), worker(1, "127.0.0.1")]
    ranks = [variables(job, peers, at, local) for at in range(2) for local in range(3)]
    own = [each["PADDLE_CURRENT_ENDPOINT"] for each in ranks]
    assert len(set(own)) == 6
    assert {each["PADDLE_TRAINER_ENDPOINTS"] for each in ranks} == {",".join(own)}


@pytest.mark.parametrize(
    ("job", "env", "backend"),
    [
        (job_of(), {}, "gloo"),
        (job_of(resources={"nvidia.com/gpu": 1}), {}, None),
        (job_of(), {"CUDA_VISIBLE_DEVICES": "3"}, None),
        (job_of(f"{LAUNCH} a.py"), {}, None),
    ],
)
def test_gloo_is_chosen_only_for_a_script_without_an_accelerator(job, env, backend):
    assert variables(job, [worker(0)], 0, env=env).get("PADDLE_DISTRI_BACKEND") == backend


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        (f"{LAUNCH} a.py", "log/default.job.worker-1"),
        (f"{LAUNCH} --log_dir=/data/logs a.py", "/data/logs/default.job.worker-1"),
        (f"sh -c '{LAUNCH} --log_dir ${{OUT}} a.py'", None),
    ],
)
def test_each_replica_has_a_log_folder_of_its_own(line, folder):
    assert variables(job_of(line), [worker(0), worker(1)], 1).get("PADDLE_LOG_DIR") == folder


def test_servers_and_trainers_get_the_variables_of_paddle_kubeflow_and_edl():
    job, peers = with_servers(replicas=3, minReplicas=2), [*SERVERS, *map(worker, range(3))]
    shared = {
        "PADDLE_PSERVERS_IP_PORT_LIST": "10.0.0.1:7164,10.0.0.2:7165",
        "PADDLE_TRAINERS_NUM": "3",
        "PADDLE_NNODES": "5",
        "PADDLE_MASTER": "10.0.0.1:99",
        "PADDLE_JOB_NAME": "job",
        "PADDLE_INIT_PSERVERS": "10.0.0.1,10.0.0.2",
        "PADDLE_INIT_NUM_GRADIENT_SERVERS": "2",
        "TRAINERS": "2",
        "PSERVERS": "2",
    }
    own = {
        "TRAINING_ROLE": ("PSERVER", "TRAINER"),
        "POD_IP": ("10.0.0.2", "10.0.1.2"),
        "PADDLE_PORT": ("7165", "7002"),
        "PADDLE_INIT_PORT": ("7165", "7164"),
        "PADDLE_SERVER_NUM": ("1", None),
        "PADDLE_TRAINER_NUM": (None, "1"),
        "PADDLE_TRAINER_ID": (None, "2"),
        "PADDLE_INIT_TRAINER_ID": (None, "2"),
    }
    expected = own | {name: (value, value) for name, value in shared.items()}
    server, trainer = variables(job, peers, 1), variables(job, peers, 4)
    assert {name: (server.get(name), trainer.get(name)) for name in expected} == expected


@pytest.mark.parametrize(
    ("trainers", "ids", "pushes"),
    [
        ([worker(0), worker(1)], [0, 1], True),
        ([worker(0, attempt=1, rejoined=True), worker(1)], [0, 1], False),
        ([worker(0), worker(3, attempt=2)], [0, 3], True),
        ([worker(1), worker(2)], [0, 2], True),
        ([worker(1, attempt=1, rejoined=True), worker(2)], [0, 2], False),
        ([worker(0, attempt=1), worker(1), worker(2)], [1, 0, 2], True),
    ],
)
def test_one_trainer_is_0_and_only_in_its_first_turn_does_it_push_weights(trainers, ids, pushes):
    peers = [*SERVERS, *trainers]
    found = [variables(with_servers(), peers, at) for at in range(2, len(peers))]
    assert [int(each["PADDLE_TRAINER_ID"]) for each in found] == ids
    assert all(int(each["PADDLE_TRAINERS_NUM"]) > max(ids) for each in found)
    assert ("TEST_MODE" not in found[ids.index(0)]) == pushes


def test_only_with_servers_do_workers_come_and_go():
    assert role_policy_of(job_of(), "worker") == RolePolicy()
    assert role_policy_of(with_servers(), "ps") == RolePolicy(must_succeed="none", is_server=True)
    free = {"restarts_alone": True, "dynamic": True, "first_saves_model": True}
    assert role_policy_of(with_servers(), "worker") == RolePolicy(**free, optional=True)
    led = with_servers(spec={"successPolicy": "Leader"})
    assert role_policy_of(led, "worker") == RolePolicy(**free, must_succeed="first")


@pytest.mark.parametrize(
    ("line", "left"),
    [
        (f"{LAUNCH} a.py --lr 1", "python a.py --lr 1"),
        (f"{LAUNCH} --server_num=1 --log_dir 'x y.py' 'my a.py' ''", "python 'my a.py' ''"),
        ("/env/bin/fleetrun --worker_num 2 a.py", "/env/bin/python a.py"),
        (
            f"sh -c 'cd x && {LAUNCH} \\\n --job_id $(date +%s) a.py; ls'",
            "sh -c 'cd x && python a.py; ls'",
        ),
    ],
)
def test_with_servers_the_launcher_is_left_out(line, left):
    job, warnings = apply_defaults(with_servers(line))
    assert [role.command for role in job.spec.roles.values()] == [shlex.split(left)] * 2
    assert ["launcher is removed" in each.problem for each in warnings] == [True] * 2
    assert apply_defaults(job) == (job, [])


@pytest.mark.parametrize("job", [job_of(f"{LAUNCH} a.py"), with_servers("python fleetrun.py")])
def test_other_commands_stay_as_they_are(job):
    settled, warnings = apply_defaults(job)
    assert (settled.spec.roles["worker"].command, warnings) == (
        job.spec.roles["worker"].command,
        [],
    )


@pytest.mark.parametrize(
    ("job", "field", "fix"),
    [
        (job_of(roles=["ps"]), "roles", "add the role worker"),
        (job_of(f"{LAUNCH} a.py", processes=2), "processes", "--nproc_per_node"),
        (with_servers(processes=2), "processes", "raise replicas"),
        (with_servers(f"{LAUNCH} ./run.sh"), "command", "without Paddle's launcher"),
    ],
)
def test_what_cannot_work_is_refused(job, field, fix):
    with pytest.raises(FieldError) as refusal:
        apply_defaults(job)
    assert refusal.value.path[-1] == field
    assert fix in refusal.value.problem
