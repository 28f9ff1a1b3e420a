"""What the two kinds called TrainingJob become: et-operator's, and Paddle EDL's."""

import pytest
from foreign_jobs import converted, read, replica, sizes, warnings

from paceline.errors import InputError
from paceline.frameworks.contract import POD_TRAITS
from paceline.lifecycle.preview import first_round

HOROVODRUN = ["horovodrun", "--host-discovery-script", "/etc/edl/discover_hosts.sh", "train"]


def et(launcher=None, worker=None, metadata=None, **spec):
    specs = {
        "launcher": replica(command=HOROVODRUN) | (launcher or {}),
        "worker": replica(2, command=None) | (worker or {}),
    }
    return {
        "apiVersion": "kai.alibabacloud.com/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "job", **(metadata or {})},
        "spec": {"etReplicaSpecs": specs, **spec},
    }


def edl(trainer=None, **spec):
    trainer = {"entrypoint": "python train.py", "min-instance": 2} | (trainer or {})
    return {
        "apiVersion": "paddlepaddle.org/v1",
        "kind": "TrainingJob",
        "metadata": {"name": "job"},
        "spec": {"trainer": trainer, "pserver": {"min-instance": 1}, **spec},
    }


def policies(spec):
    return [role.restart_policy for role in spec.roles.values()], spec.run_policy.backoff_limit


def test_et_operators_defaults():
    spec = converted(et())
    assert (spec.framework, sizes(spec.roles["worker"])) == ("horovod", (2, 2, 100_000))
    assert (spec.roles["worker"].processes, spec.run_policy.clean_pod_policy) == (1, "Running")
    assert policies(spec) == (["Never", "Never"], -1)
    assert warnings(et()) == []
    assert converted(et(cleanPodPolicy="None")).run_policy.clean_pod_policy == "None"


def test_et_operators_two_letter_cases_give_the_same_job():
    job = et(worker={"minReplicas": 1, "maxReplicas": 3})
    expected, specs = converted(job), job["spec"]["etReplicaSpecs"]
    specs["worker"]["Replicas"] = specs["worker"].pop("replicas")
    job["spec"]["etReplicaSpecs"] = {name.title(): each for name, each in specs.items()}
    assert converted(job) == expected
    assert sizes(expected.roles["worker"]) == (1, 2, 3)


@pytest.mark.parametrize(("slots", "expected"), [(None, 4), (2, 2)])
def test_slots_are_the_workers_gpus_unless_they_are_given(slots, expected):
    worker = replica(2, None, {"resources": {"limits": {"nvidia.com/gpu": "4"}}})
    assert converted(et(worker=worker, slotsPerWorker=slots)).roles["worker"].processes == expected


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (et(restartPolicy="OnFailure"), (["OnFailure", "OnFailure"], 6)),
        (et(restartPolicy="OnFailure", backoffLimit=1), (["OnFailure", "OnFailure"], 1)),
        (et(worker={"restartPolicy": "ExitCode"}), (["Never", "ExitCode"], -1)),
        (et(launcher={"restartPolicy": "Always"}), (["OnFailure", "Never"], 6)),
    ],
)
def test_et_operators_restart_policies(job, expected):
    assert policies(converted(job)) == expected


def test_et_operators_annotation_suspends_and_its_fixed_groups_run_as_mpi():
    notes = {"annotations": {"job-supervisor.kube-ai.io/job-suspended": "true"}}
    spec = converted(et(replica(command=["deepspeed", "train.py"]), metadata=notes))
    assert (spec.run_policy.suspend, spec.framework) == (True, "mpi")


def test_edls_defaults():
    spec = converted(edl())
    worker, ps = spec.roles["worker"], spec.roles["ps"]
    assert (spec.framework, spec.autoscale, sizes(worker)) == ("paddle", False, (2, 2, 2))
    assert worker.command == ps.command == ["python", "train.py"]
    assert (ps.port, ps.image) == (7164, "paddlepaddle/paddlecloud-job")
    assert policies(spec) == (["Never", "Never"], 0)
    assert warnings(edl()) == []


def test_an_elastic_edl_job_is_autoscaled_and_fails_with_as_many_trainers_as_it_began_with():
    spec = converted(edl({"min-instance": 3, "max-instance": 6}, fault_tolerant=True))
    assert (spec.autoscale, sizes(spec.roles["worker"])) == (True, (3, 3, 6))
    assert policies(spec) == (["OnFailure", "OnFailure"], 2)


def test_edls_settings_reach_the_pods_and_their_variables():
    resources = {"limits": {"alpha.kubernetes.io/nvidia-gpu": 2, "cpu": "300m"}}
    trainer = {"entrypoint": "cd a && run", "workspace": "/w", "passes": 9, "resources": resources}
    mounts, volumes = [{"name": "v", "mountPath": "/v"}], [{"name": "v", "emptyDir": {}}]
    ports = {"port": 8000, "ports_num": 2, "ports_num_for_sparse": 1}
    pod = {"volumes": volumes, "volumeMounts": mounts, "nodeSelector": {"a": "b"}}
    roles = converted(edl(trainer, host_network=True, **ports, **pod)).roles
    worker, ps = (roles[name].template["spec"] for name in ("worker", "ps"))
    assert (roles["ps"].command, roles["ps"].working_dir) == (["sh", "-c", "cd a && run"], "/w")
    assert (worker["hostNetwork"], ps["nodeSelector"], ps["volumes"]) == (True, {"a": "b"}, volumes)
    assert worker["containers"][0]["volumeMounts"] == mounts
    assert worker["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert [each["containerPort"] for each in ps["containers"][0]["ports"]] == [8000, 8001, 8002]
    variables = {"NUM_PASSES": "9", "USE_GPU": "1", "TRAINER_COUNT": "2", "PORTS_NUM": "2"}
    assert roles["ps"].env.items() >= {f"PADDLE_INIT_{k}": v for k, v in variables.items()}.items()


def test_edls_trainers_have_their_variables_without_pservers_too():
    ((job, _),) = read(edl(pserver={})).jobs
    _, (_, told, _, _) = first_round(job, "IP", {}, POD_TRAITS)
    wanted = {"PADDLE_JOB_NAME": "job", "TRAINERS": "2", "PSERVERS": "0"}
    wanted |= {"TRAINING_ROLE": "TRAINER", "PADDLE_INIT_TRAINER_ID": "1"}
    assert told.items() >= wanted.items()


def test_edls_passes_are_the_shard_queues():
    jobs = edl(), edl(passes=4), edl({"passes": 5})
    assert [converted(job).dump().get("shards") for job in jobs] == [
        None,
        {"passes": 4},
        {"passes": 5},
    ]


def test_an_etcd_of_the_users_own_is_named_to_the_script():
    job = edl({"etcd-endpoint": "near:2379"}, master={"etcd-endpoint": "http://far:2379,other"})
    worker, ps = (converted(job).roles[name].env for name in ("worker", "ps"))
    assert (worker["ETCD_IP"], worker["ETCD_ENDPOINT"], ps["ETCD_IP"]) == (
        "near",
        "near:2379",
        "far",
    )
    assert "ETCD_IP" not in converted(edl()).roles["worker"].env
    assert warnings(job) == []


def test_edls_image_is_every_roles_and_its_resources_each_ones_own_in_any_letter_case():
    pserver = {"min-instance": 1, "Resources": {"Limits": {"memory": "1Gi"}}}
    roles = converted(edl(image="own", pserver=pserver)).roles
    assert {role.image for role in roles.values()} == {"own"}
    limits = {name: role.pod.spec.containers[0].resources.limits for name, role in roles.items()}
    assert limits == {"worker": {}, "ps": {"memory": "1Gi"}}


def test_edls_first_spellings_and_an_entrypoint_that_only_a_shell_can_run():
    older = edl(hostNetwork=True, imagePullSecrets={"name": "key"})
    assert converted(older) == converted(edl(host_network=True, imagePullSecrets=[{"name": "key"}]))
    for line, command in [
        ("exec python a.py", ["sh", "-c", "exec python a.py"]),
        ("execute", ["execute"]),
    ]:
        assert converted(edl({"entrypoint": line})).roles["worker"].command == command


def test_pservers_can_be_scaled_by_hand_up_to_their_max_instance():
    job = edl(pserver={"min-instance": 1, "max-instance": 3})
    assert sizes(converted(job).roles["ps"]) == (1, 1, 3)


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (et(launcherAttachMode="kubexec"), "spec.launcherAttachMode: changes nothing"),
        (edl(master={"resources": {"limits": {}}}), "spec.master.resources: changes nothing"),
        (edl({"replicaSpec": {"kind": "Job"}}), "spec.trainer.replicaSpec: changes nothing"),
        (edl(pserver={"max-instance": 2}), "max-instance: changes nothing: min-instance is 0"),
        (edl({"resources": {"limit": {"cpu": 1}}}), "trainer.resources.limit: changes nothing"),
        (edl(faultTolerant=True), "did you mean fault_tolerant?"),
        (
            edl(
                {"max-instance": 3},
                fault_tolerant=True,
                pserver={"min-instance": 1, "max-instance": 2},
            ),
            "spec.pserver.max-instance: changes nothing",
        ),
    ],
)
def test_a_field_that_changes_nothing_is_reported(job, said):
    (warning,) = warnings(job)
    assert said in warning


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (et(launcher={"replicas": 2}), "launcher.replicas: must be 1, not 2"),
        (et(worker={"minReplicas": 3, "maxReplicas": 2}), "worker.minReplicas: is above"),
        (et(launcher=replica(command=None)), "spec.etReplicaSpecs.launcher: has no command"),
        (edl({"max-instance": 3}), "max-instance: is above min-instance, which needs fault_tol"),
        (edl({"max-instance": 1}), "spec.trainer.max-instance: is below min-instance"),
        (edl({"entrypoint": " "}), "spec.trainer.entrypoint: is empty"),
        (edl({"passes": 2}, passes=3), "spec.passes: differs from trainer.passes, which is 2"),
        (edl({"resources": {"limits": {"cpu": "x"}}}), "spec.trainer.resources.limits.cpu: "),
        (edl(VolumeMounts=[{"name": "v"}]), "spec.VolumeMounts[0].mountPath: this field is req"),
    ],
)
def test_what_cannot_run_is_refused_by_the_field_as_it_was_written(job, said):
    with pytest.raises(InputError, match=r"^job\.yaml:\d+: ") as refusal:
        read(job)
    assert said in str(refusal.value)
