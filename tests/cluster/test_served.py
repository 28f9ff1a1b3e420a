"""Other systems' kinds, given to kubectl. The installation must have `--serve all`."""

import json

import pytest
from foreign_jobs import kubeflow, replica, runtime, step, train_job

from cluster_harness import BUSYBOX, in_busybox
from harness import ACTOR, scaler, until
from paceline.formats.integrations.kinds import kind_of
from paceline.kube.api import ApiError, Resource
from paceline.kube.resources import PODS

pytestmark = pytest.mark.cluster
SLEEP = ["sleep", "3600"]


@pytest.fixture
def user(user):
    yield user
    # One that waits for a name would make its job as soon as the others are deleted.
    user.kubectl("delete", "tfjobs.training.pai.ai", "--all", "--wait=false")


class Served:
    def __init__(self, user, document):
        self.user, self.name, kind = user, document["metadata"]["name"], kind_of(document)
        self.resource = Resource(document["apiVersion"], kind.plural, kind.name)

    def get(self):
        try:
            return self.user.kube.get(self.resource, self.user.namespace, self.name)
        except ApiError as error:
            assert error.code == 404

    def patch(self, patch):
        self.user.kube.patch(self.resource, self.user.namespace, self.name, patch)

    def shows(self, holds):
        def status():
            found = (obj := self.get()).get("status", {})
            current = found.get("observedGeneration") == obj["metadata"]["generation"]
            return current and holds(found) and found

        return until(status, self.get, pause=0.1)

    def is_(self, state):
        return self.shows(
            lambda s: s.get("phase", s.get("conditions", [{}])[-1].get("type")) == state
        )

    def says(self, text):
        return self.shows(lambda status: text in status["paceline"]["message"])


def create(user, *documents):
    user.kubectl("apply", "-f", user.file(documents))
    return [Served(user, each) for each in documents if kind_of(each)]


def pod_names(user, selector=""):
    return sorted(p["metadata"]["name"] for p in user.kube.list(PODS, user.namespace, selector))


def sleeper(replicas=None, command=SLEEP, **fields):
    return replica(replicas, command, {"image": BUSYBOX}, **fields)


def test_a_pytorch_job_is_run_steered_and_deleted_through_its_own_object(user):
    def pytorch_job(command=ACTOR, **policy):
        roles = {"Worker": replica(2, command)}
        sizes = {"minReplicas": 1, "maxReplicas": 3}
        return kubeflow("PyTorchJob", roles, elasticPolicy=sizes, runPolicy=policy, colour="red")

    def workers():
        return job.get()["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"]

    talker = [*ACTOR, "print('hello from', os.getpid(), order, flush=True)"]
    (job,) = create(user, pytorch_job(talker))
    status = job.shows(lambda s: s["replicaStatuses"].get("Worker", {}).get("active") == 2)
    selector = status["replicaStatuses"]["Worker"]["selector"]
    assert pod_names(user, selector) == ["job-worker-0", "job-worker-1"]
    assert status["paceline"]["warnings"] == ["spec.colour: unknown field, which changes nothing"]
    user.kubectl("wait", "pytorchjob/job", "--for", "condition=Running")
    versions = [each["metadata"]["resourceVersion"] for each in (job.get(), user.job())]
    assert "Running" in user.kubectl("get", "pytorchjobs")
    assert "spec.colour: unknown field" in user.kubectl("describe", "pytorchjob", "job")
    assert "unchanged" in user.apply(pytorch_job(talker)).stdout
    assert job.get()["metadata"]["resourceVersion"] == versions[0]
    assert user.job()["metadata"]["generation"] == 1

    # A successor has the same name, and the output of both is kept.
    first = user.ranks(1, 2)[1]
    user.kube.delete(PODS, user.namespace, "job-worker-1")
    until(lambda: len([e for e in user.events() if e["env"]["PACELINE_INDEX"] == "1"]) > 1)
    assert pod_names(user) == ["job-worker-0", "job-worker-1"]
    lives = [first["order"], user.events(rank=1)[-1]["order"]]
    until(lambda: all(map(user("logs", "job").stdout.__contains__, lives)))

    user("scale", "job", "--replicas", 1)
    assert workers() == 1
    user("suspend", "job")
    assert job.get()["spec"]["runPolicy"]["suspend"] is True
    job.is_("Suspended")
    user.kubectl("scale", "pytorchjob/job", "--replicas", 3)
    until(lambda: user.status()["roles"]["worker"]["desired"] == 3)
    user.kubectl("scale", "pj/job", "--replicas", 2)
    until(lambda: workers() == 2)

    job.patch({"spec": {"nprocPerNode": "2"}, "metadata": {"labels": {"team": "a"}}})
    status = job.says("cannot change once the job exists")
    assert [(c["type"], c["status"]) for c in status["conditions"]][-2:] == [
        ("Accepted", "False"),
        ("Suspended", "True"),
    ]
    assert user.job()["metadata"]["labels"] == {"team": "a"}
    native = json.loads(user("convert", "-f", "job.yaml", "-o", "json").stdout)
    refused = user("apply", "-f", "-", input=json.dumps(native), code=2)
    assert "belongs to the PyTorchJob job" in refused.stderr

    # The file undoes all that, resumes the job, and gives it a time to live.
    assert "configured" in user.apply(pytorch_job(talker, ttlSecondsAfterFinished=0)).stdout
    assert "nprocPerNode" not in job.get()["spec"] and "labels" not in user.job()["metadata"]
    assert "cannot change" not in job.is_("Running")["paceline"]["message"]
    round_ = user.status()["round"]
    job.patch({"metadata": {"annotations": {"kubedl.io/immediately-start-worker": "true"}}})
    user.reaches("Running", round=round_ + 1)
    assert job.get()["metadata"]["annotations"]["kubedl.io/immediately-start-worker"] == "false"
    user.write("finish-job", "")
    assert job.is_("Succeeded")["replicaStatuses"]["Worker"]["succeeded"] == 2
    until(lambda: job.get() is None and not user.leftovers(), pause=0.2)


def test_an_object_that_cannot_start_says_why_and_starts_once_it_can(user):
    held = {"runPolicy": {"suspend": True}}
    user.apply(in_busybox("true", "taken", policy={"suspend": True}))
    native = user.job("taken")
    roles = {"Launcher": sleeper(), "Worker": sleeper()}
    watched = kubeflow("TFJob", {"Worker": sleeper()}, aimasterSpec={}, **held)
    own = {"name": "own", "kind": "TrainingRuntime"}
    rival, invalid, lacking, old, new = create(
        user,
        watched | {"apiVersion": "training.pai.ai/v1alpha1", "metadata": {"name": "taken"}},
        kubeflow(
            "JAXJob",
            {"Worker": sleeper(restartPolicy="Often")},
            metadata={"name": "invalid"},
            **held,
        ),
        train_job(metadata={"name": "lacking"}, runtimeRef=own, suspend=True),
        kubeflow("MPIJob", roles, metadata={"name": "old"}, **held),
        kubeflow("MPIJob", roles, "v2beta1", metadata={"name": "new"}, **held),
    )
    assert rival.says("which a PacelineJob has")["conditions"][-1]["reason"] == "NameTaken"
    assert user.job("taken")["metadata"]["uid"] == native["metadata"]["uid"]
    assert "ownerReferences" not in user.job("taken")["metadata"]
    said = invalid.is_("Failed")["conditions"][-1]["message"]
    assert said.startswith("spec.jaxReplicaSpecs.Worker.restartPolicy: must be OnFailure or")
    lacking.says("there is no TrainingRuntime own")
    for each in (old, new):
        each.is_("Suspended")
    limits = [user.job(name)["spec"]["runPolicy"]["backoffLimit"] for name in ("old", "new")]
    assert limits == [-1, 6]

    invalid.patch({"spec": {"jaxReplicaSpecs": {"Worker": {"restartPolicy": None}}}})
    steps = [step(container={"image": BUSYBOX})]
    create(user, runtime({"torch": {}}, steps) | {"kind": "TrainingRuntime"})
    user("delete", "taken")
    for each in (rival, invalid, lacking):
        each.is_("Suspended")
    assert rival.get()["status"]["aimaster"] == {
        "aimasterPodPhase": "Pending",
        "serviceReady": False,
    }

    # The job keeps the runtime that it started with.
    user.kubectl("delete", "trainingruntime", "own")
    lacking.patch({"spec": {"activeDeadlineSeconds": 600}})
    until(lambda: user.job("lacking")["spec"]["runPolicy"].get("activeDeadlineSeconds") == 600)

    before = new.get()["metadata"]["uid"]
    again = kubeflow("MPIJob", roles, "v2beta1", metadata={"name": "new"}, slotsPerWorker=2, **held)
    assert "replaced" in user.apply(again, flags=["--replace"]).stdout
    assert new.get()["metadata"]["uid"] != before
    assert user.job("new")["spec"]["roles"]["worker"]["processes"] == 2

    user("delete", "invalid")
    assert invalid.get() is None
    user.kubectl("delete", "pj/old", "tfjobs.training.pai.ai/taken")
    until(lambda: old.get() is None and "taken" not in user.names())


def test_et_operators_and_edls_jobs_have_their_own_status_and_pod_names(user):
    worker = sleeper(1, None, minReplicas=1)
    et_job = {
        "apiVersion": "kai.alibabacloud.com/v1alpha1",
        "kind": "TrainingJob",
        "metadata": {"name": "et"},
        "spec": {"etReplicaSpecs": {"Launcher": sleeper(), "Worker": worker}},
    }
    trainer = {"entrypoint": "sleep 3600", "min-instance": 1}
    edl_job = et_job | {"apiVersion": "paddlepaddle.org/v1", "metadata": {"name": "edl"}}
    edl_job["spec"] = {"fault_tolerant": True, "pserver": {}, "trainer": trainer}
    # A pod that is nobody's holds one name, and is left alone.
    squatter = {"containers": [{"name": "main", "image": BUSYBOX}], "schedulerName": "none"}
    about = {"name": "et-launcher", "namespace": user.namespace}
    et, edl = create(
        user,
        et_job,
        edl_job,
        {"apiVersion": "v1", "kind": "Pod", "metadata": about, "spec": squatter},
    )
    assert et.is_("Running")["currentWorkers"] == ["et-worker-0"]
    launcher, host = pod_names(user, "training-job-name=et")
    assert launcher.startswith("et-launcher-0-") and host == "et-worker-0"

    user.kubectl("apply", "-f", user.file([scaler("grow", "et", toAdd={"count": 1})]))
    assert (
        et.shows(lambda s: s.get("currentScaler"))["currentScaler"]
        == f"ScaleOut:{user.namespace}/grow"
    )
    status = et.shows(lambda s: len(s["currentWorkers"]) == 2 and s["phase"] == "Running")
    assert status["targetWorkers"] == status["currentWorkers"] == ["et-worker-0", "et-worker-1"]
    assert et.get()["spec"]["etReplicaSpecs"]["Worker"]["replicas"] == 1

    states = edl.is_("running")["replica_statuses"]
    assert [(each["training_resource_type"], each["state"]) for each in states] == [
        ("MASTER", "running"),
        ("TRAINER", "running"),
    ]
    assert edl.get()["spec"]["trainer"]["replicaSpec"]["spec"]["parallelism"] == 1
    assert "running" in user.kubectl("get", "tj", "edl")
