"""The operator as kubectl's users meet it, and as supervisors do."""

import base64
import json
import socket
import ssl
import urllib.request

import pytest

from cluster_harness import BUSYBOX, SYSTEM, counts, in_busybox
from harness import ACTOR, alive, manifest, until
from paceline.kube.resources import JOBS, PODS, SECRETS
from paceline.protocol.messages import SERVER_NAME


def test_kubectl_does_all_that_its_users_expect(user):
    job = manifest(command=[*ACTOR, "print('hello from', rank)"], minReplicas=1, maxReplicas=3)
    user.kubectl("apply", "-f", user.file([job]))
    user.kubectl("wait", "pj/job", "--for=condition=Running", "--timeout=90s")
    assert user.kubectl("get", "pj").splitlines()[1].split()[:2] == ["job", "Running"]
    user.kubectl("scale", "pj/job", "--replicas=2")
    # After steps at the new size, an error is no reason to go back to the old size.
    user.tell(user.ranks(2, 2)[1], "print('step 1'); print('step 2'); 1 / 0")
    user.ranks(3, 2)
    user.reaches("Running", round=3)
    scale = json.loads(user.kubectl("get", "pj/job", "--subresource=scale", "-o", "json"))
    assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (2, 2)
    user.running_pods()
    said = user.kubectl("logs", "-l", scale["status"]["selector"], "--tail=-1")
    assert "[rank 1, round 3] hello from 1\n" in said
    until(lambda: "ZeroDivisionError" in user.kubectl("describe", "pj/job").partition("Events:")[2])
    user.kubectl("apply", "-f", user.file([job]))
    assert user.job()["spec"]["scale"] == {"worker": 2}
    job["spec"]["roles"]["worker"]["replicas"] = 3
    user.kubectl("apply", "-f", user.file([job]))
    user.ranks(4, 3)
    user.write("finish-job", "")
    user.kubectl("wait", "pj/job", "--for=condition=Succeeded", "--timeout=90s")
    assert user.status()["counts"] == counts(failures=1, resizes=2)
    user.kubectl("delete", "pj/job")
    until(lambda: not user.leftovers(), user.leftovers, pause=user.pause)


def test_a_job_made_with_kubectl_can_be_applied_with_paceline_and_back(user):
    job = manifest(command=["torchrun", "--nproc-per-node=2", ACTOR[1]])
    user.kubectl("apply", "-f", user.file([job]))
    user.ranks(1, 2)
    job["spec"]["priority"] = 4
    assert user.apply(job).stdout == "job configured\n"
    user.kubectl("apply", "-f", user.file([job]))
    assert user.finish()["round"] == 1


@pytest.mark.parametrize("cascade", ["background", "orphan"])
def test_deleting_a_running_job_leaves_no_pod(user, cascade):
    user.apply(manifest(replicas=2))
    ranks = user.ranks(1, 2)
    user.kubectl("delete", "pj/job", f"--cascade={cascade}")
    until(lambda: not user.pods(), pause=user.pause)
    assert not any(alive(rank["pid"]) for rank in ranks)
    if cascade == "orphan":  # the rest is kept, as was asked
        user.kubectl("delete", "service,secret,configmap", "-l", "paceline.dev/uid")


def test_invalid_objects_say_why_and_harm_no_other_job(user):
    wrong = {
        "framework": (in_busybox("true", framework="caffe"), "'caffe' is not supported"),
        "image": (manifest(), "spec.roles.worker.image"),
        "list": (in_busybox("true", template={"spec": {"containers": 5}}), "must be a list"),
        "shape": (in_busybox("true", template={"spec": {"affinity": 5}}), "wrong type"),
        "typo": (
            in_busybox("true", replicas=50, template={"spec": {"nodeSelecter": {}}}),
            "nodeSelecter",
        ),
        "ours": (
            in_busybox("true", template={"metadata": {"annotations": {"paceline.dev/rank": "x"}}}),
            "remove it",
        ),
        "flag": (manifest(image=BUSYBOX, command=["torchrun", "--nodes=2", "a"]), "--nnodes"),
    }
    for name, (job, _) in wrong.items():
        user.kube.create(JOBS, job | {"metadata": {"name": name, "namespace": user.namespace}})
    user.run(in_busybox("true"))
    for name, (_, said) in wrong.items():
        assert said in user.reaches("Failed", name, reason="Invalid")["message"]
        assert not user.pods(name)


def test_nothing_is_written_while_nothing_changes(user):
    user.apply(manifest("quiet", replicas=2))
    user.ranks(1, 2, "quiet")
    user.reaches("Running", "quiet", reason="Running")
    until(lambda: user.status("quiet")["roles"]["worker"]["active"] == 2, pause=user.pause)
    before = user.job("quiet")["metadata"]["resourceVersion"]
    user.run(in_busybox("sleep 5"))  # which spans several heartbeats
    assert user.job("quiet")["metadata"]["resourceVersion"] == before


def test_a_script_runs_from_a_shipped_folder(user):
    user.write("train.sh", "#!/bin/sh\necho $RANK of $WORLD_SIZE $1").chmod(0o755)
    flags = ["--image", BUSYBOX, "--workdir", ".", "--nnodes", 2, "--no-python"]
    done = user("run", *flags, "./train.sh", "a;b")
    assert sorted(done.stdout.splitlines()) == ["[rank 0] 0 of 2 a;b", "[rank 1] 1 of 2 a;b"]


def test_both_operator_pods_are_healthy_and_one_leads(user):
    answers = []
    for pod in user.kube.list(PODS, SYSTEM):
        address = f"http://{pod['status']['podIP']}:8080"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"{address}/healthz").status == 200
        answers.append(opener.open(f"{address}/readyz").read())
    assert sorted(answers) == [b"leading\n", b"standing by\n"]


class Caller:
    """Speaks to the operator with what a job's own code can read in its pod."""

    def __init__(self, user, name):
        pod = user.pod(0, name)
        (main,) = pod["spec"]["containers"]
        told = next(each for each in main["env"] if each["name"] == "PACELINE_SUPERVISOR")
        (secret,) = user.kube.list(SECRETS, user.namespace, f"paceline.dev/job={name}")
        self.token = base64.b64decode(secret["data"]["token"]).decode()
        self.hello = json.loads(told["value"])["hello"] | {"token": self.token}
        self.digest = pod["metadata"]["annotations"]["paceline.dev/credential"]
        self._trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._trust.load_verify_locations(
            cadata=pod["metadata"]["annotations"]["paceline.dev/authority"]
        )
        self._address = user.leader()["status"]["podIP"], 8443

    def replies(self, *messages):
        """Up to the first order."""
        plain = socket.create_connection(self._address)
        with self._trust.wrap_socket(plain, server_hostname=SERVER_NAME) as connection:
            connection.sendall("".join(json.dumps(each) + "\n" for each in messages).encode())
            for line in connection.makefile():
                yield (reply := json.loads(line))
                if "order" in reply:
                    return


def test_one_jobs_credential_can_neither_read_nor_steer_another(user):
    user.apply(manifest("one"), manifest("two"))
    _, (rank,) = user.ranks(1, 1, "one"), user.ranks(1, 1, "two")
    one, two = Caller(user, "one"), Caller(user, "two")
    lie = {"report": {"round": 1, "state": "finished"}}
    for token in (one.token, two.digest, ""):
        replies = list(one.replies({"hello": two.hello | {"token": token}}, lie))
        assert replies == [{"refused": "no such replica, or wrong credential"}]
    assert list(one.replies({"hello": one.hello | {"job": "none"}})) == []
    own = list(one.replies({"hello": one.hello}, {"report": {"round": 1, "state": "running"}}))
    assert own[-1]["order"]["wiring"]["variables"]["PACELINE_JOB"] == "one"
    assert two.hello["job"] not in json.dumps(own)
    assert user.reaches("Running", "two")["counts"] == counts()
    assert alive(rank["pid"])
    assert two.token not in json.dumps([user.job("two"), user.pods("two"), rank["env"]])


def test_a_copy_of_a_jobs_pod_is_not_taken_for_it(user):
    user.apply(manifest())
    (rank,) = user.ranks(1, 1)
    kept = {
        field: user.pod(0)["metadata"][field] for field in ("labels", "annotations", "finalizers")
    }
    container = {"name": "main", "image": BUSYBOX, "command": ["false"]}
    spec = {"restartPolicy": "Never", "containers": [container]}
    user.kube.create(
        PODS, {"metadata": kept | {"name": "copy", "namespace": user.namespace}, "spec": spec}
    )
    user.kubectl("wait", "pod/copy", "--for=jsonpath={.status.phase}=Failed", "--timeout=90s")
    user.kubectl("delete", "pod/copy")
    assert alive(rank["pid"])
    assert user.finish()["counts"] == counts()


def test_a_job_nested_deeper_than_python_reads_is_invalid_and_disturbs_no_other(user):
    deep = manifest("deep", image=BUSYBOX, template={"spec": {"affinity": "DEEP"}})
    text = json.dumps(deep).replace('"DEEP"', '{"a":' * 3000 + "1" + "}" * 3000)
    user.write("deep.json", text)
    user.kubectl("create", "--raw", JOBS.path(user.namespace), "-f", str(user.folder / "deep.json"))
    user.apply(manifest())
    assert user.finish()["counts"] == counts()
    assert user.reaches("Failed", "deep")["reason"] == "Invalid"
