"""What AIMaster's manifests become. `test_monitor_policy` has what the policy then does."""

from dataclasses import replace

import pytest
from foreign_jobs import aimaster, converted, kubeflow, read, replica, warnings
from simulation import Rehearsal

from paceline.api.overlay import pod_of
from paceline.errors import InputError
from paceline.formats.kubeflow.aimaster_status import status_of
from paceline.frameworks.contract import POD_TRAITS, RuntimeTraits
from paceline.lifecycle.preview import first_round

MONITORING = "pai.ai/enable-error-monitoring"
POLICY = {
    "executionMode": "Sync",
    "enableJobRestart": True,
    "maxNumOfJobRestart": 7,
    "enableLogHangDetection": True,
    "logHangIntervalInSeconds": 70,
    "enablePodCompletedDetection": True,
    "podCompletedIntervalInSeconds": 80,
    "maxNumOfSameError": 4,
    "maxToleratedFailureRate": "0.3",
    "enableLogDirectToNas": True,
}
MONITOR = {
    "restartScope": "Group",
    "maxJobRestarts": 7,
    "hangTimeoutSeconds": 70,
    "finishTimeoutSeconds": 80,
    "maxSameError": 4,
    "maxFailureRate": 0.3,
    "logFolder": "/nas/logs",
}
MOUNTS = [{"name": name, "mountPath": f"/{name}"} for name in ("data", "own", "nas")]
VOLUMES = [
    {"name": "data", "nfs": {"path": "/", "readOnly": True}},
    {"name": "own", "hostPath": {"path": "/var"}},
    {"name": "nas", "persistentVolumeClaim": {"claimName": "nas"}},
]
WORKER = {"Worker": replica(2, container={"volumeMounts": MOUNTS}, pod={"volumes": VOLUMES})}


def job_of(document):
    return read(document).jobs[0][0]


def with_replica(*args, command=None, container=None, **fields):
    master = replica(1, command, {"image": "master", "args": list(args), **(container or {})})
    return kubeflow("TFJob", WORKER | {"aimaster": master | fields})


def test_the_fields_and_the_flags_that_an_image_is_given_mean_the_same():
    document = aimaster(POLICY, WORKER, image="master")
    assert (converted(document).monitor.dump(), warnings(document)) == (MONITOR, [])
    flags = pod_of(job_of(document), "aimaster").main.args
    assert converted(aimaster(None, WORKER, extraArgs=" ".join(flags))).monitor.dump() == MONITOR
    assert converted(with_replica(*flags)).monitor.dump() == MONITOR


def test_flags_in_the_spelling_of_pai_dlc_and_several_to_a_string():
    args = [
        "--job-execution-mode sync --enable-job-restart  --max-num-of-job-restart 7 ",
        *("--enable-job-hang-detection=True", "--job-hang-interval", "70", "--own=1"),
        "--enable-job-exit-hang-detection true --job-exit-hang-interval=80",
        "--max_num_of_same_error=4 --max-tolerated-failure-rate '0.3' --enable-log-redirect-to-nas",
    ]
    assert converted(with_replica(*args)).monitor.dump() == MONITOR
    assert warnings(with_replica(*args)) == []


def test_extra_args_override_the_fields():
    extra = "--execution-mode=async --max-tolerated-failure-rate -1 --enable-job-restart=false"
    monitor = converted(aimaster(POLICY, WORKER, extraArgs=extra)).monitor
    assert (monitor.restart_scope, monitor.job_restart) == ("Replica", False)
    assert (monitor.max_failure_rate, monitor.hang_timeout_seconds) == (None, None)


def test_the_defaults():
    both = {"enableLogHangDetection": True, "enablePodCompletedDetection": True}
    assert converted(aimaster(both)).monitor.dump() == {
        "restartScope": "Group",
        "jobRestart": False,
        "maxSameError": 10,
        "hangTimeoutSeconds": 1800,
        "finishTimeoutSeconds": 600,
    }


@pytest.mark.parametrize(
    ("flag", "ours"), [("ExitCodeAndErrorMsg", "ExitCode"), ("Never", "Never")]
)
def test_the_fault_tolerant_policy_is_every_roles(flag, ours):
    extra = f"--enable-job-restart --fault-tolerant-policy={flag}"
    roles = {"Worker": replica(restartPolicy="OnFailure")}
    assert converted(aimaster(None, roles, extraArgs=extra)).roles["worker"].restart_policy == ours


def test_one_that_is_not_enabled_leaves_the_plain_job():
    document = aimaster(POLICY, WORKER, enabled=False, image="master")
    plain = kubeflow("TFJob", WORKER, successPolicy="AllWorkers")
    assert job_of(document) == job_of(plain)
    assert status_of(job_of(document), Rehearsal(document).status) is None


@pytest.mark.parametrize(
    ("kind", "roles"),
    [
        ("PyTorchJob", "Master Worker"),
        ("PaddleJob", "Worker"),
        ("XGBoostJob", "Master Worker"),
        ("JAXJob", "Worker"),
        ("MPIJob", "Launcher Worker"),
    ],
)
def test_both_forms_work_on_the_other_kinds(kind, roles):
    roles = {name: replica() for name in roles.split()}
    block = {"image": "master", "jobMonitorPolicy": {"maxNumOfSameError": 2}}
    master = {"AIMaster": replica(container={"args": ["--max-num-of-same-error=2"]})}
    for document in (kubeflow(kind, roles, aimasterSpec=block), kubeflow(kind, roles | master)):
        spec = converted(document)
        assert (spec.monitor.max_same_error, spec.roles["aimaster"].helper) == (2, True)


def test_an_image_becomes_a_helper():
    block = {"serviceAccountName": "watcher", "restartPolicy": "Always", "extraArgs": "--a  b"}
    job = job_of(aimaster({"enableJobRestart": False}, image="master", **block))
    role, pod = job.spec.roles["aimaster"], pod_of(job, "aimaster")
    assert (role.restart_policy, role.template["spec"]["serviceAccountName"]) == (
        "Always",
        "watcher",
    )
    assert (pod.main.image, pod.main.args) == ("master", ["--enable-job-restart=false", "--a", "b"])
    assert pod.resources == {"cpu": 1, "memory": 2**30}
    assert [each.name for each in pod.main.env] == ["JOB_NAME", "JOB_TYPE", "NAMESPACE"]
    assert set(role.known_as.labels) == {"group-name", "job-name", "replica-type"}
    assert job_of(aimaster(None, image="master")).spec.roles["aimaster"].restart_policy == "Never"


def test_every_container_is_told_where_the_helper_is():
    document = with_replica(container={"ports": [{"name": "tfjob-port", "containerPort": 6000}]})
    document["spec"]["tfReplicaSpecs"]["Worker"] = worker = replica()
    worker["template"]["spec"]["containers"].append({"name": "proxy"})
    job = job_of(document)
    for runtime, host in [
        (POD_TRAITS, "job-aimaster"),
        (RuntimeTraits(loopback="lo"), "127.0.0.1"),
    ]:
        told = {env["DEEPRECMASTER_ADDR"] for _, env, _, _ in first_round(job, "IP", {}, runtime)}
        assert told == {f"{host}:6000"}
    (told,) = job.spec.roles["worker"].pod.spec.containers[1].env
    assert (told.name, told.value) == ("DEEPRECMASTER_ADDR", "$(PACELINE_JOB)-aimaster:6000")


def test_the_monitoring_annotation_turns_the_watching_on_and_off_while_the_job_runs():
    def annotated(text):
        return {"annotations": {MONITORING: text}}

    on, off = (job_of(aimaster(POLICY, WORKER, notes)) for notes in (None, annotated("false")))
    assert on.metadata.annotations[MONITORING] == "true"
    assert set(off.spec.monitor.dump()) == {"restartScope", "maxJobRestarts", "logFolder"}
    assert on.frozen_change(off) is None
    plain = kubeflow("TFJob", WORKER, metadata=annotated("true"))
    assert converted(plain).monitor.dump() == {"maxSameError": 10}


@pytest.mark.parametrize(("code", "phase"), [(0, "Succeeded"), (1, "Failed"), (None, "Succeeded")])
def test_the_status_follows_the_helper(code, phase):
    def shown():
        return tuple(status_of(job.job, job.status).values())

    job = Rehearsal(with_replica(command=["serve"]), running=False)
    assert shown() == ("Pending", False)
    job.settle()
    assert shown() == ("Running", True)
    for name in ("worker-0", "worker-1") if code is None else ("aimaster-0",):
        job.ends(name, code or 0)
    assert shown() == (phase, False)


def test_with_no_helper_the_status_is_that_of_our_monitor():
    job = Rehearsal(aimaster({}))
    for phase, theirs in [
        ("Queued", "Pending"),
        ("Restarting", "Running"),
        ("Failed", "Succeeded"),
    ]:
        shown = status_of(job.job, replace(job.status, phase=type(job.status.phase)(phase)))
        assert shown == {"aimasterPodPhase": theirs, "serviceReady": theirs == "Running"}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (aimaster({"executionMode": "Asynch"}), "executionMode: must be Sync or Async"),
        (aimaster({"maxToleratedFailureRate": "30%"}), "Rate: must be a share from 0 to 1"),
        (aimaster({"maxToleratedFailureRate": "nan"}), "Rate: must be a share from 0 to 1"),
        (aimaster({"logHangIntervalInSeconds": 0}), "InSeconds: must be at least 1"),
        (aimaster(None, extraArgs="--job-hang-interval=1h"), "--job-hang-interval must be a whole"),
        (with_replica("--enable-job-restart=maybe"), "--enable-job-restart must be true or false"),
        (with_replica(replicas=2), "replicas: must be 1"),
        (
            aimaster({}, None, {"annotations": {MONITORING: "on"}}),
            'must be "true" or "false"',
        ),
        (kubeflow("TFJob", {"AIMaster": replica()}), "has no replicas"),
    ],
)
def test_a_mistake_is_named(document, words):
    with pytest.raises(InputError, match=rf"^job\.yaml:\d+: .*{words}"):
        read(document)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (aimaster({"maxNumOfJobRestart": 5}), "changes nothing: enableJobRestart is not true"),
        (
            aimaster(
                {"executionMode": "Async", "enableLogHangDetection": True},
                {"PS": replica(), "Worker": replica()},
            ),
            "it is for executionMode Sync",
        ),
        (aimaster({"enableLogDirectToNas": True}), "so logs go to ./logs"),
        (aimaster({}, {"Worker": replica(restartPolicy="OnFailure")}), "no failure is retried"),
        (aimaster(None, extraArgs="--verbose"), "--verbose changes nothing"),
        (with_replica("--enable-job-restrat"), "did you mean --enable-job-restart?"),
        (aimaster(None, serviceAccountName="a"), "serviceAccountName: changes nothing"),
        (aimaster(POLICY, {"Worker": replica(), "AIMaster": replica()}), "replica overrides it"),
        (aimaster({"executionMode": "Async"}), "ranks that do not communicate"),
    ],
)
def test_what_does_not_do_as_it_seems_draws_one_warning(document, words):
    (warning,) = warnings(document)
    assert words in warning
