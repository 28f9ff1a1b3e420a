"""Served objects: their status in each format's shape, and edits between them and their jobs."""

import json

import pytest
from foreign_jobs import kubeflow, read, replica, runtime, train_job

from harness import manifest
from paceline.api.status import Condition, Grant, Group, Phase, RoleStatus, Status, format_time
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.integrations import owned_job
from paceline.formats.integrations import edits, reader
from paceline.formats.integrations.foreign_status import (
    StatusInput,
    convert_status,
    status_as_written,
)
from paceline.formats.integrations.kinds import KINDS, kind_of
from paceline.installation.crds import definitions
from paceline.installation.manifests.objects import objects
from paceline.installation.settings import GROUPS

ELASTIC = {"elasticPolicy": {"minReplicas": 1, "maxReplicas": 4}}
SUSPENDED = "job-supervisor.kube-ai.io/job-suspended"


def pytorch(size=2, role="Worker", **spec):
    return kubeflow("PyTorchJob", {role: replica(size)}, **spec)


def et():
    specs = {"launcher": replica(), "worker": replica(2, None, minReplicas=1)}
    head = {"apiVersion": "kai.alibabacloud.com/v1alpha1", "kind": "TrainingJob"}
    return head | {"metadata": {"name": "job"}, "spec": {"etReplicaSpecs": specs}}


def edl(**spec):
    trainer = {"entrypoint": "python train.py", "min-instance": 2}
    spec |= {"trainer": trainer, "pserver": {"min-instance": 1}}
    return et() | {"apiVersion": "paddlepaddle.org/v1", "spec": spec}


def job_of(document):
    return reader.read(reader.as_written(document)).job


def at(time, phase, roles=None, **fields):
    """`roles` has each one's desired, active, succeeded and failed."""
    counts = {name: RoleStatus(*each) for name, each in (roles or {}).items()}
    latest = Condition("Admitted", "True", "", "", time)
    return Status(phase, message=f"at {time}", conditions=(latest,), roles=counts, **fields)


def shape(document, status, **more):
    return convert_status(StatusInput(kind_of(document), job_of(document), status, 1, **more))


def test_a_kubeflow_client_finds_the_state_in_the_last_condition_and_in_the_newest_true_one():
    story = {
        (Phase.QUEUED, "Created"): "",
        (Phase.RUNNING, "Running"): "",
        (Phase.SCALING, "Restarting"): "Running",
        (Phase.SUSPENDED, "Suspended"): "Restarting Running",
        (Phase.STARTING, "Created"): "Restarting Running Suspended",
        (Phase.FAILED, "Failed"): "Restarting Running Suspended",
    }
    earlier = {}
    for time, ((phase, state), over) in enumerate(story.items(), 2):
        earlier = shape(pytorch(), at(time, phase), earlier=earlier)
        assert shape(pytorch(), at(time, phase), earlier=earlier) == earlier
        conditions = earlier["conditions"]
        true = [each for each in conditions if each["status"] == "True"]
        assert conditions[-1] is max(true, key=lambda each: each["lastTransitionTime"])
        assert (conditions[-1]["type"], conditions[-1]["message"]) == (state, f"at {time}")
        assert conditions[-1]["reason"] == f"PyTorchJob{state}"
        assert sorted(each["type"] for each in conditions if each not in true) == over.split()
        assert ("startTime" in earlier) == (phase is not Phase.SUSPENDED)
    reasons = {each["type"]: each["reason"] for each in conditions}
    assert reasons["Suspended"] == "PyTorchJobResumed"


@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [("TFJob", "PS", "ps"), ("PaddleJob", "Master", "ps"), ("MPIJob", "Launcher", "launcher")],
)
def test_replica_statuses_are_by_their_names_and_all_succeed_with_the_job(kind, theirs, ours):
    job, roles = kubeflow(kind, {theirs: replica(), "Worker": replica(2)}), {ours: (1, 1, 0, 3)}
    running = shape(job, at(2, Phase.RUNNING, roles))["replicaStatuses"]
    assert running.keys() == {theirs, "Worker"}
    assert running[theirs].items() >= {"active": 1, "succeeded": 0, "failed": 3}.items()
    assert f"training.kubeflow.org/replica-type={theirs.lower()}" in running[theirs]["selector"]
    ended = shape(job, at(3, Phase.SUCCEEDED, roles, completion_time=3))
    assert ended["replicaStatuses"][theirs].items() >= {"active": 0, "succeeded": 1}.items()
    assert ended["completionTime"] == format_time(3)


def test_et_operators_status_names_its_workers_and_its_scaler():
    grant = Grant.of(["worker"], [("worker", index) for index in (0, 2, 10)])
    group = Group({"launcher": "0", "worker": "0,2"}, 1, 1, 1, running=True)
    running = at(2, Phase.RUNNING, round=3, grant=grant, group=group)
    status = shape(et(), running, scaler="ScaleOut:a/b")
    assert status.items() >= {"phase": "Scaling", "currentScaler": "ScaleOut:a/b"}.items()
    assert status["targetWorkers"] == ["job-worker-0", "job-worker-2", "job-worker-10"]
    assert (status["currentWorkers"], status["restartCount"]) == (status["targetWorkers"][:2], 2)
    assert status["replicaStatuses"].keys() == {"Launcher", "Worker"}
    types = [each["type"] for each in shape(et(), running)["conditions"]]
    assert types == ["Created", "WorkersCreated", "WorkersReady", "LauncherCreated", "Running"]


def test_a_train_job_is_complete_and_counts_its_replicated_jobs():
    job = train_job("torch-distributed", {"numNodes": 2})
    running = shape(job, at(2, Phase.RUNNING, {"worker": (2, 2)}, replicas=2))["jobsStatus"]
    counts = {"active": 1, "ready": 1, "succeeded": 0, "failed": 0, "suspended": 0}
    assert running == [{"name": "node", **counts}]
    ended = shape(job, at(3, Phase.SUCCEEDED, {"worker": (2,)}))
    assert (ended["conditions"][-1]["type"], ended["jobsStatus"][0]["succeeded"]) == ("Complete", 1)


@pytest.mark.parametrize(
    ("ours", "trainers", "phase", "master", "state", "counts"),
    [
        (Phase.QUEUED, (2,), "", "", "", {}),
        (Phase.STARTING, (2,), "creating", "running", "starting", {"starting": 2}),
        (Phase.RUNNING, (2, 1), "running", "running", "running", {"running": 1, "starting": 1}),
        (Phase.SUCCEEDED, (2, 0, 2), "succeeded", "succeeded", "succeeded", {"succeeded": 2}),
        (Phase.FAILED, (2, 0, 0, 2), "failed", "failed", "failed", {"failed": 2}),
    ],
)
def test_edls_phases_and_states(ours, trainers, phase, master, state, counts):
    status = at(2, ours, {"worker": trainers, "ps": (1, 1)})
    found = shape(edl(fault_tolerant=True), status)
    assert (found["phase"], found["reason"], found["scale_status"]) == (phase, "at 2", {})
    parts = {each.pop("training_resource_type"): each for each in found["replica_statuses"]}
    assert (list(parts), parts["MASTER"]["state"]) == (["MASTER", "PSERVER", "TRAINER"], master)
    assert parts["TRAINER"] == {"state": state, "resource_states": counts}
    assert len(shape(edl(), status)["replica_statuses"]) == 2


def test_edls_replica_spec_follows_the_size_and_is_not_read_back():
    stored, kind = edl(), kind_of(edl())
    for size in (2, 3):
        status = at(2, Phase.RUNNING, {"worker": (size,), "ps": (1,)})
        stored = edits.merge_patch(stored, edits.edl_patch(kind, stored, job_of(stored), status))
        assert stored["spec"]["trainer"]["replicaSpec"]["spec"]["parallelism"] == size
        assert edits.edl_patch(kind, stored, job_of(stored), status) == {}
    assert stored["spec"]["pserver"]["replicaSpec"]["metadata"]["name"] == "job-pserver"
    assert reader.as_written(stored) == reader.as_written(edl())


@pytest.mark.parametrize(
    ("document", "field", "said"),
    [
        (edl(), "phase", "running"),
        (et(), "conditions", "TrainingJobRunning"),
        (kubeflow("MPIJob", {"Launcher": replica()}, "v2beta1"), "conditions", "MPIJobRunning"),
        (kubeflow("XGBoostJob", {"Master": replica()}), "conditions", "XGBoostJobRunning"),
        (pytorch(aimasterSpec={}), "aimaster", '"serviceReady": true'),
        (train_job("torch-distributed"), "jobsStatus", "node"),
        (manifest(), "phase", "Running"),
    ],
)
def test_a_converted_job_can_show_the_status_of_its_format(document, field, said):
    view = read(document).jobs[0][0].dump() | {"status": at(2, Phase.RUNNING).dump()}
    view["metadata"]["creationTimestamp"] = format_time(1)
    assert said in json.dumps(status_as_written(view)[field])


@pytest.mark.parametrize(
    ("document", "patch"),
    [
        (
            pytorch(role="worker", **ELASTIC),
            {
                "spec": {
                    "pytorchReplicaSpecs": {"worker": {"replicas": 3}},
                    "runPolicy": {"suspend": True},
                }
            },
        ),
        # Its range follows from its size, and would shift.
        (pytorch(), {"spec": {"runPolicy": {"suspend": True}}}),
        (et(), {"metadata": {"annotations": {SUSPENDED: "true"}}}),
        (train_job("torch-distributed"), {"spec": {"suspend": True}}),
        (edl(), {}),
    ],
)
def test_a_request_is_copied_to_the_owner_only_where_that_says_just_the_same(document, patch):
    written, sizes = reader.as_written(document), {"worker": 3}
    kind, job = kind_of(document), job_of(document)
    assert edits.spec_patch(kind, written, None, job, sizes, suspend=True) == patch
    assert edits.spec_patch(kind, written, None, job, {}, suspend=False) == {}


def child_of(document):
    owner = edits.merge_patch(document, {"metadata": {"uid": "1"}})
    made = owned_job.create(owner, job_of(document), None)
    return edits.merge_patch(made, {"metadata": {"resourceVersion": "1"}})


def followed(child, document, echo=False):
    child = edits.merge_patch(child, owned_job.update_patch(child, job_of(document), echo=echo))
    assert owned_job.update_patch(child, job_of(document), echo=False) == {}
    return child


def test_only_what_the_owner_changes_flows_down():
    notes = {"annotations": {"old": "x", conventions.RESTART: "1", conventions.VACANT: "{}"}}
    child = child_of(pytorch(metadata=notes, runPolicy={"activeDeadlineSeconds": 9}, **ELASTIC))
    assert conventions.VACANT not in child["metadata"]["annotations"]
    asked = {"priority": 5, "scale": {"worker": 4}, "runPolicy": {"suspend": True}}
    child = edits.merge_patch(child, {"spec": asked})
    child["metadata"]["annotations"][conventions.RESTART] = "2"

    notes = {"annotations": {"new": "y", conventions.RESTART: "1"}}
    child = followed(child, pytorch(metadata=notes, runPolicy={"backoffLimit": 1}, **ELASTIC))
    policy, notes = child["spec"]["runPolicy"], child["metadata"]["annotations"]
    assert (policy["backoffLimit"], policy.get("activeDeadlineSeconds")) == (1, None)
    assert (notes.get("old"), notes["new"], notes[conventions.RESTART]) == (None, "y", "2")
    assert (policy["suspend"], child["spec"]["priority"]) == (True, 5)
    assert conventions.sizes(child) == {"worker": 4}

    assert conventions.sizes(followed(child, pytorch(3, **ELASTIC))) == {"worker": 3}
    # The owner is only catching up with a request that a later one has overtaken.
    assert conventions.sizes(followed(child, pytorch(3, **ELASTIC), echo=True)) == {"worker": 4}


@pytest.mark.parametrize(
    "spoilt", ["", "[]", '{"given": 1}', '{"given": {"spec": 1}, "runtime": 0}']
)
def test_a_spoilt_note_is_written_afresh(spoilt):
    child = child_of(pytorch())
    edited = edits.merge_patch(child, {"metadata": {"annotations": {conventions.SERVED: spoilt}}})
    assert followed(edited, pytorch()) == child


def test_a_fault_in_a_runtime_is_said_to_be_there():
    broken = reader.as_written(runtime({"flux": {}}))
    problem = reader.read(reader.as_written(train_job()), broken).problem
    assert problem.startswith("in its runtime, spec.mlPolicy.flux: Flux is not supported")


def test_a_job_for_multikueue_is_left_alone():
    assert reader.is_managed_elsewhere(
        pytorch(runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"})
    )
    assert not reader.is_managed_elsewhere(pytorch(runPolicy="nonsense"))


def test_nothing_of_a_group_is_defined_or_allowed_unless_it_is_asked_for():
    assert set(GROUPS) == {kind.group for kind in KINDS}
    for serve in ([], ["paddlepaddle.org"]):
        made = json.dumps(objects("ops", {"image": "i", "etOperatorKinds": False, "serve": serve}))
        assert [group for group in GROUPS if f'"{group}"' in made and "kai" not in group] == serve


def test_a_definition_that_was_applied_over_ours_is_not_ours():
    for definition in definitions.served():
        assert conventions.is_our_definition(definition)
        definition["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": {"type": "object"}}
        assert not conventions.is_our_definition(definition)
