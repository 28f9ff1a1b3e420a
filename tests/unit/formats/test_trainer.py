"""What a TrainJob and its runtime become."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from foreign_jobs import converted, read, runtime, sizes, step, train_job, warnings

from paceline.api.documents import read_documents, to_yaml
from paceline.api.overlay import host_of, labels_of, pod_of
from paceline.cli.commands import apply
from paceline.errors import InputError
from paceline.formats import read_bundle
from paceline.frameworks.contract import POD_TRAITS
from paceline.lifecycle.preview import first_round

GPUS = {"limits": {"nvidia.com/gpu": 4}}
WORK = {"volumeMounts": [{"name": "work", "mountPath": "/work"}]}
VOLUME = {"volumes": [{"name": "work", "emptyDir": {}}]}
FETCH = step("fetch", "dataset-initializer", WORK, VOLUME)
SSHD = step("node", None, {"command": ["/usr/sbin/sshd", "-De"]})
MPI = [SSHD, step("launcher", after={"node": "Ready"})]


def job_of(*documents):
    ((job, _),) = read(*documents).jobs
    return job


def env(container):
    return {variable.name: variable.value for variable in container.env}


def patches(pod, name="node"):
    jobs = [{"name": name, "template": {"spec": {"template": pod}}}]
    return [
        {"manager": "m", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": jobs}}}}
    ]


def test_the_manuals_example():
    page = (Path(__file__).parents[3] / "docs/reference/formats/trainer.md").read_text()
    text = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    (document,) = read_documents("job.yaml", text.encode())
    worker = converted(document.value).roles["worker"]
    assert (worker.replicas, worker.processes) == (2, 2)


@pytest.mark.parametrize(
    ("name", "framework", "roles"),
    [
        ("torch", "pytorch", {"worker": 3}),
        ("jax", "jax", {"worker": 3}),
        ("xgboost", "xgboost", {"worker": 3}),
        ("deepspeed", "mpi", {"launcher": 1, "worker": 2}),
        ("mlx", "mpi", {"launcher": 1, "worker": 2}),
    ],
)
def test_the_stock_runtimes_are_built_in(name, framework, roles):
    job = train_job(f"{name}-distributed", {"numNodes": 3, "numProcPerNode": 2, "image": "mine"})
    spec = converted(job)
    assert (spec.framework, {n: r.replicas for n, r in spec.roles.items()}) == (framework, roles)
    for role in spec.roles.values():
        assert (role.processes, role.pod.spec.containers[0].image) == (2, "mine")
    assert (spec.run_policy.backoff_limit, spec.run_policy.clean_pod_policy) == (6, "None")
    assert warnings(job) == []


def test_a_runtime_is_found_on_either_side_and_goes_before_a_stock_one():
    own, job = runtime({"jax": {}}, name="torch-distributed"), train_job("torch-distributed")
    assert converted(own, job).framework == converted(job, own, own).framework == "jax"


def test_a_namespaced_runtime_is_the_one_in_the_jobs_namespace():
    def of(namespace, nodes):
        metadata = {"name": "own", "namespace": namespace}
        return runtime({"numNodes": nodes}) | {"kind": "TrainingRuntime", "metadata": metadata}

    reference = {"name": "own", "kind": "TrainingRuntime"}
    job = train_job(metadata={"namespace": "b"}, runtimeRef=reference)
    assert converted(of("a", 2), of(None, 3), of("b", 4), job).roles["worker"].replicas == 4
    assert "in another namespace" in read(of("a", 2), job).missing_runtimes[0]
    assert (
        "did you mean the TrainingRuntime own?" in read(of("a", 2), train_job()).missing_runtimes[0]
    )


def test_the_trainer_is_laid_over_the_container_called_node():
    variables = [{"name": "A", "value": "old"}, {"name": "B", "value": "kept"}]
    node = step(container={"args": ["kept.py"], "env": variables, "resources": GPUS})
    node["template"]["spec"]["template"]["spec"]["containers"].insert(0, {"name": "main"})
    trainer = {"command": ["python"], "env": [{"name": "A", "value": "new"}], "image": "mine"}
    trainer["resourcesPerNode"] = {"requests": {"cpu": 2}}
    pod = pod_of(job_of(runtime({}, [node]), train_job(trainer=trainer)), "worker")
    assert (pod.main.name, pod.main.image, pod.command) == ("node", "mine", ["python", "kept.py"])
    assert env(pod.main).items() >= {"A": "new", "B": "kept"}.items()
    assert pod.resources == {"cpu": 2}


@pytest.mark.parametrize(
    ("own", "given", "resources", "expected"),
    [
        (None, None, None, "1"),
        (None, None, {"requests": {"cpu": "2500m"}, "limits": {"cpu": 8}}, "3"),
        (None, None, GPUS, "auto"),
        (None, "cpu", {"limits": {"cpu": 2, "nvidia.com/gpu": 4}}, "2"),
        (5, None, GPUS, "5"),
        (5, "6", None, "6"),
    ],
)
def test_torchs_ranks_in_a_node(own, given, resources, expected):
    job = train_job(trainer={"numProcPerNode": given, "resourcesPerNode": resources})
    main = pod_of(job_of(runtime({"torch": {"numProcPerNode": own}}), job), "worker").main
    assert env(main)["PET_NPROC_PER_NODE"] == expected


def test_nodes_have_the_names_and_variables_of_a_job_set():
    command = ["train", "$(PET_MASTER_ADDR):$(PET_MASTER_PORT)", "$$(PET_MASTER_ADDR)"]
    job = job_of(train_job("torch-distributed", {"numNodes": 2, "command": command}))
    assert host_of(job, ("worker", 1)) == ("job-node-0-1", "job")
    assert labels_of(job, ("worker", 1)) == {
        "jobset.sigs.k8s.io/jobset-name": "job",
        "jobset.sigs.k8s.io/replicatedjob-name": "node",
        "jobset.sigs.k8s.io/job-index": "0",
        "batch.kubernetes.io/job-completion-index": "1",
    }
    _, (_, defaults, _, _) = first_round(job, "10.0.0.1", {}, POD_TRAITS)
    assert (defaults["PET_MASTER_ADDR"], defaults["PET_NODE_RANK"]) == ("10.0.0.1", "1")
    assert pod_of(job, "worker").command[1:] == ["$(MASTER_ADDR):$(MASTER_PORT)", command[2]]


def test_an_elastic_policy_is_the_workers_range():
    elastic = {"minNodes": 2, "maxNodes": 5, "maxRestarts": 1}
    documents = runtime({"torch": {"elasticPolicy": elastic}}), train_job()
    spec = converted(*documents)
    assert (sizes(spec.roles["worker"]), spec.run_policy.backoff_limit) == ((2, 2, 5), 1)
    assert warnings(*documents) == []


def test_xgboost_has_a_rank_for_each_gpu():
    job = job_of(train_job("xgboost-distributed", {"numNodes": 2, "resourcesPerNode": GPUS}))
    assert next(first_round(job, "host", {}, POD_TRAITS))[2]["DMLC_NUM_WORKER"] == "8"


@pytest.mark.parametrize(
    ("is_node", "nodes", "hosts"),
    [
        (False, 2, ["job-worker-0", "job-worker-1"]),
        (True, 2, ["localhost", "job-worker-0"]),
        (True, 1, ["localhost"]),
    ],
)
def test_mpi_has_a_slot_for_each_gpu_of_each_node(is_node, nodes, hosts):
    mpi = {"runLauncherAsNode": is_node, "mpiImplementation": "MPICH", "sshAuthMountPath": "/k"}
    trainer = {"numNodes": nodes, "resourcesPerNode": GPUS, "command": ["mpirun", "train"]}
    job = job_of(runtime({"mpi": mpi}, MPI), train_job(trainer=trainer))
    files = next(first_round(job, "host", {}, POD_TRAITS))[3]
    assert files["/etc/mpi/hostfile"].split() == [f"{host}:4" for host in hosts]
    assert bool(pod_of(job, "launcher").resources) == is_node
    assert job.spec.mpi.ssh_auth_mount_path == "/k"
    programs = [pod_of(job, name).command[0] for name in job.spec.roles]
    assert programs == ["mpirun", "/usr/sbin/sshd"][:nodes]


@pytest.mark.parametrize("field", ["runtimePatches", "podTemplateOverrides", "podSpecOverrides"])
def test_patches_are_merged_in_every_spelling(field):
    mount = {"name": "data", "mountPath": "/data"}
    pod = {
        "nodeSelector": {"zone": "b"},
        "tolerations": [{"key": "new"}],
        "volumes": [{"name": "work", "hostPath": {"path": "/w"}}, {"name": "data", "emptyDir": {}}],
        "containers": [{"name": "node", "volumeMounts": [mount]}],
    }
    target = {"targetJobs": [{"name": "node"}]}
    written = {
        "runtimePatches": patches({"spec": pod}),
        "podTemplateOverrides": [target | {"spec": pod}],
        "podSpecOverrides": [target | pod],
    }
    own = VOLUME | {"nodeSelector": {"zone": "a", "disk": "ssd"}, "tolerations": [{"key": "old"}]}
    documents = runtime({}, [step(container=WORK, pod=own)]), train_job(**{field: written[field]})
    merged = converted(*documents).roles["worker"].template["spec"]
    assert merged["nodeSelector"] == {"zone": "b", "disk": "ssd"}
    assert (merged["tolerations"], merged["volumes"]) == (pod["tolerations"], pod["volumes"])
    assert merged["containers"][0]["volumeMounts"] == [*WORK["volumeMounts"], mount]
    assert warnings(*documents) == []


def test_the_job_sets_labels_are_the_jobs():
    own = runtime({})
    own["spec"]["template"]["metadata"] = {"labels": {"a": "runtime", "b": "runtime"}}
    patch = {"trainingRuntimeSpec": {"template": {"metadata": {"labels": {"b": "patch"}}}}}
    job = train_job(metadata={"labels": {"c": "own"}}, runtimePatches=[patch], labels={"c": "old"})
    assert job_of(own, job).metadata.labels == {"a": "runtime", "b": "patch", "c": "own"}


def test_a_step_that_would_write_to_one_volume_from_several_pods_must_be_allowed():
    claim = {"volumes": [{"name": "work", "persistentVolumeClaim": {"claimName": "data"}}]}
    prepare = step("prepare", "dataset-initializer", WORK | {"command": ["tokenize"]}, claim)
    own, job = runtime({"numNodes": 2}, [prepare, step()]), train_job()
    with pytest.raises(InputError, match="prepare would run in 2 pods at once"):
        converted(own, job)
    job["metadata"]["annotations"] = {"paceline.dev/concurrent-steps": "true"}
    assert converted(own, job).roles["worker"].replicas == 2


def test_earlier_steps_become_the_first_init_containers():
    clean = step("clean", None, {"name": "node"}, after={"fetch": "Complete"})
    node = step(pod={"initContainers": [{"name": "own"}]}, after={"clean": "Complete"})
    dataset = {"storageUri": "s3://d", "secretRef": {"name": "keys"}, "env": [{"name": "A"}]}
    documents = runtime({}, [FETCH, clean, node]), train_job(initializer={"dataset": dataset})
    pod = converted(*documents).roles["worker"].pod.spec
    assert [each.name for each in pod.init_containers] == ["fetch", "clean-node", "own"]
    assert env(pod.init_containers[0]) == {"STORAGE_URI": "s3://d", "A": ""}
    assert pod.init_containers[0].env_from[0].secret_ref.name == "keys"
    assert ([volume.name for volume in pod.volumes], warnings(*documents)) == (["work"], [])


def test_a_volume_claim_comes_with_the_job():
    claim = {"metadata": {"name": "work"}, "spec": {"accessModes": ["ReadWriteMany"]}}
    own = runtime({}, [step(container=WORK)], volumeClaimPolicies=[{"templates": [claim]}])
    bundle = read(own, train_job(metadata={"namespace": "team"}))
    (made,) = (each.value for each in bundle.companions)
    assert (made["kind"], made["spec"]) == ("PersistentVolumeClaim", claim["spec"])
    assert made["metadata"] == {"name": "work-job", "namespace": "team"}
    volumes = bundle.jobs[0][0].spec.roles["worker"].template["spec"]["volumes"]
    assert volumes == [{"name": "work", "persistentVolumeClaim": {"claimName": "work-job"}}]
    assert "work-job outlives the job" in bundle.warnings[0]


def test_limits_come_from_the_job_and_its_runtime():
    node = step(backoffLimit=1, activeDeadlineSeconds=50, parallelism=3)
    job_set = {"failurePolicy": {"maxRestarts": 2}, "network": {"subdomain": "net"}}
    own = runtime({}, [node], ttlSecondsAfterFinished=0, **job_set)
    own["spec"]["podGroupPolicy"] = {"coscheduling": {"scheduleTimeoutSeconds": 30}}
    job = job_of(own, train_job(suspend=True, activeDeadlineSeconds=90))
    policy = job.spec.run_policy
    assert (policy.backoff_limit, policy.suspend, policy.ttl_seconds_after_finished) == (5, True, 0)
    assert (policy.active_deadline_seconds, policy.start_deadline_seconds) == (50, 30)
    assert (job.spec.roles["worker"].replicas, host_of(job, ("worker", 0))[1]) == (3, "net")
    queued = train_job(metadata={"labels": {"kueue.x-k8s.io/queue-name": "q"}}, suspend=True)
    spec = converted(own, queued)
    assert (spec.queue, spec.run_policy.suspend) == ("q", False)


OWN_COUNT = ["torchrun", "--nproc_per_node=3", "train.py"]
JOBS = "spec.template.spec.replicatedJobs"
POD = "template.spec.template.spec"


@pytest.mark.parametrize(
    ("own", "job", "said"),
    [
        (runtime({}), train_job(trainer={"numNode": 2}), "trainer.numNode: .* numNodes"),
        (runtime({}), train_job(managedBy="x"), "managedBy: changes nothing"),
        (runtime({}), train_job(initializer={"model": {}}), "initializer.model: changes nothing"),
        (runtime({}), train_job(trainer={"resourcesPerNode": {"cpu": 1}}), "PerNode.cpu: unknown"),
        (runtime({"torch": {"x": 1}}), train_job(), "mlPolicy.torch.x: unknown"),
        (runtime({}, coordinator={}), train_job(), "coordinator: changes nothing"),
        (runtime({}, failurePolicy={"rules": []}), train_job(), "rules: changes nothing"),
        (runtime({}, network={"enableDNSHostnames": False}), train_job(), "always resolve"),
        (runtime({}, [step(podFailurePolicy={})]), train_job(), "podFailurePolicy: changes"),
        (runtime({"numNodes": 2}, [step(parallelism=3)]), train_job(), "parallelism: changes"),
        (runtime({}, [step(pod={"restartPolicy": "Never"})]), train_job(), "restartPolicy: chan"),
        (runtime({"numNodes": 2}, [FETCH, step()]), train_job(), "fetch runs in each of the 2"),
        (
            runtime({}, [FETCH, step()], successPolicy={"operator": "Any"}),
            train_job(),
            "successPolicy: changes nothing",
        ),
        (
            runtime({}, [FETCH, step()]),
            train_job(runtimePatches=patches({"spec": {"serviceAccountName": "a"}}, "fetch")),
            r"runtimePatches\[0\].*serviceAccountName: changes nothing: fetch runs in the pod",
        ),
        (
            runtime({"torch": {}}),
            train_job(trainer={"numProcPerNode": 2, "command": OWN_COUNT}),
            "numProcPerNode: changes nothing: the command's own",
        ),
    ],
)
def test_what_changes_nothing_draws_one_warning(own, job, said):
    (warning,) = warnings(own, job)
    assert re.search(said, warning)


@pytest.mark.parametrize(
    ("own", "job", "said"),
    [
        (runtime({"flux": {}}), {}, "runtime spec.mlPolicy.flux: Flux is not supported"),
        (
            runtime({"torch": {}, "jax": {}}),
            {},
            "runtime spec.mlPolicy.jax: cannot be combined with torch",
        ),
        (runtime({"numNodes": "2"}), {}, "runtime spec.mlPolicy.numNodes: must be a whole"),
        (runtime({"mpi": {}}), {}, f"runtime {JOBS}: needs a job called launcher"),
        (runtime({}, [step() | {"replicas": 2}]), {}, f"runtime {JOBS}[0].replicas: must be 1"),
        (runtime({}, [step(), step("ps", None)]), {}, f"runtime {JOBS}[1]: ps would run during"),
        (
            runtime({}, [step(), step("x", "model-initializer", after={"node": "Complete"})]),
            {},
            f"runtime {JOBS}[1]: x would run during or after node",
        ),
        (
            runtime({}, [step(after={"x": "Complete"})]),
            {},
            f"runtime {JOBS}[0].dependsOn[0].name: no earlier job is called x",
        ),
        (
            runtime({}, [step("x", "model-initializer", parallelism=2), step()]),
            {},
            f"runtime {JOBS}[0].template.spec.parallelism: must be 1",
        ),
        (
            runtime({}, [FETCH, step(pod={"volumes": [{"name": "work", "secret": {}}]})]),
            {},
            f"runtime {JOBS}[0].{POD}.volumes[0]: differs from another volume work",
        ),
        (
            runtime({"mpi": {"sshAuthMountPath": "keys"}}, MPI),
            {},
            'runtime spec.mlPolicy.mpi.sshAuthMountPath: "keys" is not allowed',
        ),
        (
            runtime({"torch": {}}, [step(container={"env": [{"name": "PET_NNODES"}]})]),
            {},
            f"runtime {JOBS}[0].{POD}.containers[0].env[0]: PET_NNODES is set for each node",
        ),
        (runtime({}), {"trainer": {"numNodes": 0}}, "job spec.trainer.numNodes: must be at least"),
        (runtime({}), {"trainer": {"numProcPerNode": "gpu"}}, "job spec.trainer.numProcPerNode: "),
        (runtime({}), {"trainer": {"numProcPerNode": True}}, "job spec.trainer.numProcPerNode: "),
        (
            runtime({}),
            {"trainer": {"env": [{"name": "N", "value": 1}]}},
            "job spec.trainer.env[0].value: must be text",
        ),
        (
            runtime({}),
            {"trainer": {"resourcesPerNode": {"limits": {"gpu": 1}}}},
            "job spec.trainer.resourcesPerNode.limits.gpu: unknown resource",
        ),
        (
            runtime({"torch": {}}),
            {"trainer": {"command": ["torchrun", "--bad", "a.py"]}},
            "job spec.trainer: torchrun: unknown flag --bad",
        ),
        (runtime({}), {"trainer": {"command": ["tune", "run"]}}, "job spec.trainer.command: torch"),
        (
            runtime({"mpi": {}}, [step("launcher")]),
            {"trainer": {"numNodes": 2}},
            "job spec.trainer.numNodes: must be 1",
        ),
        (runtime({}), {"managedBy": "kueue.x-k8s.io/multikueue"}, "job spec.managedBy: asks Multi"),
        (
            runtime({}),
            {"podSpecOverrides": [{"targetJobs": [{"name": "x"}]}]},
            "job spec.podSpecOverrides[0].targetJobs[0].name: the runtime has no job x; it has",
        ),
        (
            runtime({}),
            {"runtimePatches": patches({"spec": {"containers": [{"name": "x"}]}})},
            "job spec.runtimePatches[0].trainingRuntimeSpec.template.spec.replicatedJobs[0]"
            f".{POD}.containers[0].name: is not among the runtime's containers: node",
        ),
    ],
)
def test_an_error_is_told_once_with_the_file_line_and_field_that_hold_it(own, job, said):
    texts = {"job": to_yaml(train_job(**job)), "runtime": to_yaml(own)}
    documents = [each for n, text in texts.items() for each in read_documents(n, text.encode())]
    with pytest.raises(InputError) as raised:
        read_bundle(documents)
    file, line, rest = re.fullmatch(r"(\w+):(\d+): (.*)", str(raised.value)).groups()
    assert f"{file} {rest}".startswith(said)
    field, written = rest.partition(":")[0], texts[file].splitlines()[int(line) - 1].strip()
    assert written.startswith("- ") if field.endswith("]") else field.split(".")[-1] in written


def paceline(tmp_path, verb, *documents):
    flags = []
    for at, document in enumerate(documents):
        (file := tmp_path / f"{at}.yaml").write_text(to_yaml(document))
        flags += ["-f", str(file)]
    result = CliRunner().invoke(getattr(apply, verb), flags, catch_exceptions=False)
    assert result.exit_code == 0
    return result


def test_only_validate_does_without_the_runtime(tmp_path):
    job, said = train_job("torch-distribute"), r"0.yaml:\d+: spec.runtimeRef.name: .* another -f"
    assert re.search(said, paceline(tmp_path, "validate", job).stderr)
    for verb in ("convert", "apply"):
        with pytest.raises(InputError, match=f"{said}.* did you mean .* torch-distributed"):
            paceline(tmp_path, verb, job)


def test_runtimes_alone_are_valid_but_cannot_be_applied(tmp_path):
    own = runtime({})
    assert paceline(tmp_path, "validate", own).stdout == "clustertrainingruntime/own is valid\n"
    result = paceline(tmp_path, "convert", own)
    assert result.stdout == "" and "is not stored" in result.stderr
    with pytest.raises(InputError, match=r"is not stored.* TrainJob"):
        paceline(tmp_path, "apply", own)


def test_the_back_ends_errors_find_their_way_through_merged_lists(tmp_path):
    secret = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "k"}}}
    node = step(container={"env": [{"name": "A"}]}, pod={"initContainers": [{"name": "own"}]})
    fetch = step("fetch", "dataset-initializer", {"command": ["fetch"], "env": [{"name": "A"}]})
    own = runtime({"torch": {}}, [fetch, node])
    needy = step(container={"env": [{"name": "A"}, secret]})
    for documents, said in [
        ((own, train_job(trainer={"env": [secret]})), r"1.yaml:\d+: spec.trainer.env\[0\]"),
        ((own, train_job(initializer={"dataset": {"env": [secret]}})), r"1.yaml.*dataset.env\[0\]"),
        ((runtime({"torch": {}}, [needy]), train_job()), r"0.yaml.*containers\[0\].env\[1\]"),
    ]:
        with pytest.raises(InputError, match=f"{said}: the Secret keys is not in the file"):
            paceline(tmp_path, "validate", *documents)
