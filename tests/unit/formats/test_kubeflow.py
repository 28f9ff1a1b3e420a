"""What Kubeflow's kinds become."""

import pytest
from foreign_jobs import converted, kubeflow, read, replica, sizes, warnings

from paceline.errors import InputError
from paceline.frameworks.contract import POD_TRAITS
from paceline.lifecycle.preview import first_round

TORCHRUN = ["torchrun", "train.py"]
MPIRUN = replica(command=["mpirun", "python", "train.py"])
HOST = replica(2, command=None)


def pytorch(worker=None, **spec):
    return kubeflow("PyTorchJob", {"Worker": worker or replica(2, TORCHRUN)}, **spec)


def mpi(version, launcher=MPIRUN, worker=HOST, **spec):
    return kubeflow("MPIJob", {"Launcher": launcher, "Worker": worker}, version, **spec)


@pytest.mark.parametrize(
    ("kind", "theirs", "framework", "ours", "restart", "success"),
    [
        ("PyTorchJob", "Master Worker", "pytorch", "master worker", "OnFailure", "Leader"),
        ("PyTorchJob", "Worker", "pytorch", "worker", "OnFailure", None),
        ("TFJob", "chief PS WORKER", "tensorflow", "chief ps worker", "Never", None),
        ("PaddleJob", "Master Worker", "paddle", "ps worker", "OnFailure", None),
        ("XGBoostJob", "Master Worker", "xgboost", "master worker", "Never", "Leader"),
        ("JAXJob", "Worker", "jax", "worker", "Never", None),
        ("MPIJob", "Launcher Worker", "mpi", "launcher worker", "Never", None),
    ],
)
def test_each_kind_keeps_its_own_defaults(kind, theirs, framework, ours, restart, success):
    job = kubeflow(kind, {name: replica() for name in theirs.split()})
    spec = converted(job)
    assert (spec.framework, list(spec.roles)) == (framework, ours.split())
    assert {(r.restart_policy, r.replicas) for r in spec.roles.values()} == {(restart, 1)}
    assert spec.success_policy == success
    assert (spec.run_policy.backoff_limit, spec.run_policy.clean_pod_policy) == (-1, "None")
    assert warnings(job) == []


def test_the_run_policy_carries_over():
    policy = {
        "cleanPodPolicy": "All",
        "ttlSecondsAfterFinished": 0,
        "activeDeadlineSeconds": 90,
        "backoffLimit": 0,
        "suspend": True,
    }
    scheduling = {"scheduleTimeoutSeconds": 30, "queue": "team"}
    spec = converted(pytorch(runPolicy=policy | {"schedulingPolicy": scheduling}))
    assert spec.run_policy.dump().items() >= (policy | {"startDeadlineSeconds": 30}).items()
    assert spec.queue == "team"


def test_the_run_policys_fields_count_where_the_first_operators_had_them():
    policy = {"cleanPodPolicy": "All", "ttlSecondsAfterFinished": 0, "activeDeadlineSeconds": 9}
    policy |= {"backoffLimit": 0, "schedulingPolicy": {"queue": "team"}}
    for kind, roles, version in [("TFJob", "Worker", "v1"), ("MPIJob", "Launcher", "v2beta1")]:
        older = kubeflow(kind, {roles: replica()}, version, **policy)
        newer = kubeflow(kind, {roles: replica()}, version, runPolicy=policy)
        assert (converted(older), warnings(older)) == (converted(newer), [])


def test_a_job_that_is_suspended_for_kueue_is_queued_and_keeps_its_time_limit():
    labels = {"kueue.x-k8s.io/queue-name": "team", "kueue.x-k8s.io/max-exec-time-seconds": "60"}
    policy = {"suspend": True, "activeDeadlineSeconds": 90}
    spec = converted(pytorch(metadata={"labels": labels}, runPolicy=policy))
    assert (spec.queue, spec.run_policy.suspend) == ("team", False)
    assert spec.run_policy.active_deadline_seconds == 60


@pytest.mark.parametrize(
    ("spec", "command", "processes"),
    [
        ({"nprocPerNode": "3"}, TORCHRUN, 3),
        ({"nprocPerNode": 3}, TORCHRUN, 3),
        ({"elasticPolicy": {"nProcPerNode": 3}}, TORCHRUN, 3),
        ({"nprocPerNode": "3"}, ["torchrun", "--nproc-per-node=2", "train.py"], 2),
        ({"nprocPerNode": "3"}, ["python", "train.py"], 1),
    ],
)
def test_nproc_per_node_is_for_torchrun(spec, command, processes):
    job = pytorch(replica(2, command), **spec)
    assert converted(job).roles["worker"].processes == processes
    assert bool(warnings(job)) == (processes == 1)


def test_a_python_rank_gets_torchruns_settings_too():
    ((job, _),) = read(kubeflow("PyTorchJob", {"Master": replica(), "Worker": replica(2)})).jobs
    *_, (slot, defaults, _, _) = first_round(job, "10.0.0.1", {}, POD_TRAITS)
    assert slot == ("worker", 1)
    expected = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "10.0.0.1"}
    assert defaults.items() >= expected.items()


@pytest.mark.parametrize("kind", ["PyTorchJob", "PaddleJob"])
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"minReplicas": 1, "maxReplicas": 4}, (1, 2, 4)),
        ({"minReplicas": 3, "maxReplicas": 4}, (3, 3, 4)),
        ({"maxReplicas": 2}, (2, 2, 2)),
        ({"minReplicas": 0, "maxReplicas": 0}, (2, 2, 2)),
    ],
)
def test_an_elastic_policy_sizes_the_workers(kind, policy, expected):
    job = kubeflow(kind, {"Worker": replica(2)}, elasticPolicy=policy)
    assert sizes(converted(job).roles["worker"]) == expected


def test_the_sizes_of_an_elastic_policy_count_the_master():
    roles, policy = (
        {"Master": replica(), "Worker": replica(2)},
        {"minReplicas": 2, "maxReplicas": 5},
    )
    assert sizes(
        converted(kubeflow("PyTorchJob", roles, elasticPolicy=policy)).roles["worker"]
    ) == ((1, 2, 4))


@pytest.mark.parametrize(("backoff", "restarts", "limit"), [(None, 5, 5), (2, 5, 2), (9, 5, 5)])
def test_the_smallest_retry_limit_wins_and_a_launchers_retries_hold_under_never(
    backoff, restarts, limit
):
    worker = replica(2, TORCHRUN, restartPolicy="Never")
    policies = {"elasticPolicy": {"maxRestarts": restarts}, "runPolicy": {"backoffLimit": backoff}}
    spec = converted(pytorch(worker, **policies))
    assert (spec.run_policy.backoff_limit, spec.roles["worker"].restart_policy) == (
        limit,
        "OnFailure",
    )


def test_the_container_that_the_kind_names_is_the_main_one():
    worker = replica()
    worker["template"]["spec"]["containers"] = [
        {"name": "main", "command": ["proxy"]},
        {"name": "pytorch", "command": TORCHRUN},
    ]
    role = converted(pytorch(worker, nprocPerNode="2")).roles["worker"]
    assert (role.main_container, role.processes) == ("pytorch", 2)


def test_tensorflows_own_fields():
    ports = {"ports": [{"name": "tfjob-port", "containerPort": 3333}]}
    roles = {"PS": replica(container=ports), "Worker": replica(2), "Evaluator": replica(0)}
    spec = converted(kubeflow("TFJob", roles, successPolicy="AllWorkers", enableDynamicWorker=True))
    assert (spec.success_policy, spec.tensorflow.dynamic_workers) == ("AllWorkers", True)
    assert {name: role.port for name, role in spec.roles.items()} == {"ps": 3333, "worker": None}
    assert sizes(spec.roles["worker"]) == (1, 2, 100_000)


def test_mpi_v2beta1s_own_fields():
    fields = {"mpiImplementation": "MPICH", "sshAuthMountPath": "/home/me/.ssh"}
    spec = converted(mpi("v2beta1", slotsPerWorker=4, runLauncherAsWorker=True, **fields))
    assert spec.mpi.dump() == {
        "implementation": "MPICH",
        "sshAuthMountPath": "/home/me/.ssh",
        "launcherHasSlots": True,
    }
    assert {(r.processes, r.restart_policy) for r in spec.roles.values()} == {(4, "OnFailure")}
    assert spec.run_policy.backoff_limit == 6


def test_mpi_v1s_own_fields():
    launcher = replica(command=["mpirun", "x"], container={"resources": {"limits": {"a.b/gpu": 2}}})
    launcher["template"]["spec"]["containers"].insert(0, {"name": "proxy"})
    spec = converted(
        mpi("v1", launcher, slotsPerWorker=2, mainContainer="trainer", cleanPodPolicy="All")
    )
    assert (spec.mpi.launcher_has_slots, spec.run_policy.clean_pod_policy) == (True, "All")
    assert spec.roles["launcher"].main_container == "trainer"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("-np 4 --min-np 2 --max-np 9", (1, 2, 4)), ("--num-proc=4", (2, 2, 100_000))],
)
def test_an_mpi_job_that_discovers_its_hosts_is_elastic_horovod(flags, expected):
    line = f"horovodrun {flags} --host-discovery-script /etc/mpi/discover_hosts.sh python x.py"
    spec = converted(mpi("v1", replica(command=line.split()), slotsPerWorker=2))
    assert (spec.framework, sizes(spec.roles["worker"])) == ("horovod", expected)


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (pytorch(elasticPolicy={"rdzvBackend": "etcd"}), "spec.elasticPolicy.rdzvBackend: changes"),
        (pytorch(elasticPolicy={"metrics": [{}]}), "spec.elasticPolicy.metrics: changes nothing"),
        (pytorch(runPolicy={"backofLimit": 1}), "changes nothing; did you mean backoffLimit?"),
        (pytorch(replica(replica=4)), "Worker.replica: unknown field"),
        (pytorch(runPolicy={"schedulingPolicy": {"minAvailable": 1}}), "minAvailable: changes"),
        (pytorch(replica(pod={"restartPolicy": "Never"})), "spec.restartPolicy: changes nothing"),
        (kubeflow("TFJob", {"Chief": replica()}, successPolicy="AllWorkers"), "chief decides"),
        (mpi("v2beta1", launcherCreationPolicy="AtStartup"), "waits for the workers"),
    ],
)
def test_a_field_that_changes_nothing_is_reported(job, said):
    (warning,) = warnings(job)
    assert said in warning


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (kubeflow("PyTorchJob", {"Master": replica(2)}), "Master.replicas: must be 1, not 2"),
        (kubeflow("PyTorchJob", {"Chief": replica()}), "Chief: this role is not supported"),
        (kubeflow("PyTorchJob", {"Worker": replica(0)}), "pytorchReplicaSpecs: has no replicas"),
        (kubeflow("JAXJob", {"Worker": replica(), "worker": replica()}), "worker: given twice"),
        (kubeflow("XGBoostJob", {"Worker": replica()}), "needs the role Master"),
        (kubeflow("TFJob", {"Chief": replica(2)}), "spec.tfReplicaSpecs.Chief.replicas: is 2"),
        (kubeflow("MPIJob", {"Worker": HOST}), "needs the role Launcher"),
        (pytorch(replica("2")), 'Worker.replicas: must be a whole number, not "2"; remove the'),
        (pytorch({"replicas": 1}), "Worker.template: has no container"),
        (pytorch(nprocPerNode="many"), "spec.nprocPerNode: must be auto, cpu, gpu or a number"),
        (pytorch(nprocPerNode="2", elasticPolicy={"nProcPerNode": 3}), "nProcPerNode is 3"),
        (pytorch(elasticPolicy={"minReplicas": 3, "maxReplicas": 2}), "minReplicas: is 3, above"),
        (pytorch(runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}), "another cluster"),
        (pytorch(metadata={"name": "My_Job"}), 'metadata.name: "My_Job" is not allowed'),
        (mpi("v1", cleanPodPolicy="All", runPolicy={"cleanPodPolicy": "None"}), "not the same"),
        (kubeflow("TFJob", {"Worker": replica(container={"ports": 5})}), "ports: must be a list"),
        (mpi("v1alpha1"), "an MPIJob has kubeflow.org/v1 or kubeflow.org/v2beta1"),
    ],
)
def test_what_cannot_run_is_refused_by_the_field_as_it_was_written(job, said):
    with pytest.raises(InputError, match=r"^job\.yaml:\d+: ") as refusal:
        read(job)
    assert said in str(refusal.value)
