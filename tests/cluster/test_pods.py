"""What a job's pods are made of, and what becomes of a job whose pods cannot run."""

import json
import re

import pytest

from cluster_harness import BUSYBOX, counts, in_busybox
from harness import ACTOR, manifest, until
from paceline.kube.resources import NAMESPACES, PODS, QUOTAS, SERVICES

CONFINED = {
    "runAsNonRoot": True,
    "runAsUser": 12345,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def template(main=None, **pod):
    return {"spec": {"containers": [{"name": "main", **(main or {})}], **pod}}


NOBODY = {"labelSelector": {"matchLabels": {"is": "nobody"}}, "topologyKey": "kubernetes.io/os"}
BESIDE_NOBODY = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [NOBODY]}}
KEYS_AS_VOLUME = template(
    {"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]},
    volumes=[{"name": "keys", "secret": {"secretName": "keys"}}],
)


def test_an_image_without_python_restarts_in_place_under_restricted_pod_security(user):
    level = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    user.kube.patch(NAMESPACES, None, user.namespace, level)
    user.apply(in_busybox("true", "careless"))
    user.says('violates PodSecurity "restricted', "careless")
    line = 'echo "$(id -u) $(hostname) $(RANK) $(cat hello)"; exit $((PACELINE_ROUND == 1))'
    user.write("code/hello", "shipped")
    pod = template({"securityContext": CONFINED}, automountServiceAccountToken=False)
    done = user.run(in_busybox(line, template=pod), flags=["--workdir", "code"])
    assert done.stdout == "[rank 0] 12345 job-worker-0 0 shipped\n" * 2
    (pod,) = user.pods()
    assert pod["status"]["phase"] == "Succeeded"
    assert not pod["metadata"].get("finalizers")


def test_the_template_is_kept_whole(user):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
    secret["stringData"] = {"token": "s3cr3t"}
    main = {
        "image": "overridden:1",
        "command": ["sh", "-c"],
        "args": ["echo $(TOKEN) $A $(cat /keys/token /work/made) $(df /dev/shm | tail -1)"],
        "env": [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "token"}}}],
        "resources": {"limits": {"memory": "100Mi", "cpu": "1"}},
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in ("keys", "work")],
    }
    make = {"name": "make", "image": BUSYBOX, "command": ["sh", "-c", "echo made > /work/made"]}
    pod = template(
        main,
        initContainers=[make | {"volumeMounts": main["volumeMounts"]}],
        volumes=[
            {"name": "keys", "secret": {"secretName": "keys"}},
            {"name": "work", "emptyDir": {}},
        ],
        tolerations=[{"key": "reserved", "operator": "Exists"}],
        hostNetwork=True,
    )
    pod["metadata"] = {"labels": {"team": "a"}, "annotations": {"note": "kept"}}
    short = {"env": {"A": "$$"}, "resources": {"cpu": "10m", "memory": "200Mi"}}
    job = manifest(command=None, image=BUSYBOX, template=pod, **short)
    words = user.run(job, secret).stdout.split()
    assert words[2:5] == ["s3cr3t", "$$", "s3cr3tmade"]
    assert int(words[6]) > 64 << 10
    (made,) = user.pods()
    assert (made["metadata"]["labels"]["team"], made["metadata"]["annotations"]["note"]) == (
        "a",
        "kept",
    )
    assert made["metadata"]["ownerReferences"][0]["uid"] == user.job()["metadata"]["uid"]
    assert made["spec"]["hostNetwork"]
    assert made["spec"]["tolerations"][0]["key"] == "reserved"
    assert made["spec"]["terminationGracePeriodSeconds"] > 30
    assert made["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "10m", "memory": "200Mi"},
        "limits": {"cpu": "1", "memory": "200Mi"},
    }


def test_a_sidecar_finishes_its_upload_after_the_job_has_succeeded(user):
    mounts = {"volumeMounts": [{"name": "out", "mountPath": "/out"}]}
    upload = "until [ -e /out/model ]; do sleep 0.1; done; sleep 4; cat /out/model"
    pod = template(mounts, volumes=[{"name": "out", "emptyDir": {}}])
    sidecar = {"name": "upload", "image": BUSYBOX, "command": ["sh", "-c", upload], **mounts}
    pod["spec"]["containers"].append(sidecar)
    user.run(in_busybox("echo weights > /out/model", template=pod))
    (made,) = user.pods()
    assert "activeDeadlineSeconds" not in made["spec"]
    assert "weights" in user.kubectl("logs", made["metadata"]["name"], "-c", "upload")


def test_pods_find_one_another_by_name(user):
    user.apply(manifest(replicas=2))
    first, second = user.ranks(1, 2)
    (service,) = user.kube.list(SERVICES, user.namespace)
    assert service["spec"]["clusterIP"] == "None"
    name = f"job-worker-1.{service['metadata']['name']}"
    find = f"os.system('until getent hosts {name} > found; do sleep 0.2; done'); note('found')"
    user.tell(first, find)
    until(lambda: user.events("found"))
    assert (user.folder / "found").read_text().split()[0] == second["env"]["PACELINE_POD_IP"]


@pytest.mark.parametrize(
    ("role", "said"),
    [
        (
            {"image": "localhost/absent:1", "template": template({"imagePullPolicy": "Never"})},
            "the image localhost/absent:1 cannot be pulled",
        ),
        ({"template": template(affinity=BESIDE_NOBODY)}, "cannot be scheduled: 0/"),
        (
            {"template": template({"envFrom": [{"secretRef": {"name": "keys"}}]})},
            '"keys" not found',
        ),
        ({"template": KEYS_AS_VOLUME}, 'secret "keys" not found'),
    ],
    ids=["image", "unschedulable", "secret", "volume"],
)
def test_a_pod_that_cannot_start_is_named_and_the_start_deadline_applies(user, role, said):
    user.apply(in_busybox("true", **role))
    assert user.says(said)["phase"] == "Starting"
    until(lambda: said in user.kubectl("events", "--for", "pacelinejob/job", "--types", "Warning"))
    user.apply(in_busybox("true", policy={"startDeadlineSeconds": 1}, **role))
    assert said in user.reaches("Failed", reason="StartDeadlineExceeded")["message"]
    until(lambda: not user.pods())
    answer = json.loads(user("why", "job", "-o", "json").stdout)
    cause = answer["cause"]
    assert (cause["role"], cause["index"]) == ("worker", 0) and said in cause["message"]
    assert cause["kind"] in ("MissingImage", "Unschedulable", "CannotStart") and answer["advice"]


def set_quota(user, pods):
    user.kube.apply(
        QUOTAS,
        {
            "metadata": {"name": "few", "namespace": user.namespace},
            "spec": {"hard": {"pods": pods}},
        },
    )
    hard = lambda: user.kube.get(QUOTAS, user.namespace, "few")["status"].get("hard")  # noqa: E731
    until(lambda: hard() == {"pods": str(pods)}, pause=user.pause)


def test_a_quota_that_fits_half_a_group_is_shown_holds_nothing_and_is_tried_again(user):
    set_quota(user, 2)
    job = manifest(replicas=2)
    job["spec"]["roles"]["master"] = {"replicas": 2, "command": ACTOR}
    user.apply(job)
    assert "exceeded quota: few" in user.says("no pod is held until all 4 fit")["message"]
    until(lambda: not user.pods(), pause=user.pause)
    assert (user.status()["phase"], user.events()) == ("Starting", [])
    set_quota(user, 3)
    user.run(in_busybox("true", "other"))
    assert not user.pods()
    set_quota(user, 4)
    user.ranks(1, 4)
    assert user.finish()["counts"] == counts()


def test_an_elastic_job_starts_with_the_pods_that_it_can_have_and_grows_later(user):
    set_quota(user, 2)
    user.apply(manifest(replicas=4, minReplicas=2))
    assert [actor["env"]["WORLD_SIZE"] for actor in user.ranks(1, 2)] == ["2", "2"]
    assert "exceeded quota: few" in user.reaches("Running", reason="Growing")["message"]
    set_quota(user, 3)
    user.ranks(2, 3)


def test_running_out_of_memory_is_a_failure_that_is_named(user):
    hog = [*ACTOR, "round_ == 1 and b'x' * 2**29"]
    user.apply(
        manifest(command=hog, template=template({"resources": {"limits": {"memory": "128Mi"}}}))
    )
    user.ranks(2, 1)
    status = user.finish()
    assert (status["incident"]["reason"], status["counts"]) == ("OOMKilled", counts(failures=1))
    assert "ran out of memory" in status["incident"]["message"]


def test_an_eviction_is_a_disruption_and_gives_the_ranks_their_grace(user):
    user.apply(
        manifest(replicas=2, command=[*ACTOR, "on_term(lambda: None)"], restartPolicy="Never")
    )
    ranks = user.ranks(1, 2)
    user.evict(user.pod(1))
    until(lambda: len(user.events("term")) == 2)
    for rank in ranks:
        user.tell(rank, "print('saved'); os._exit(143)")
    user.ranks(2, 2)
    status = user.finish()
    assert status["counts"] == counts(disruptions=1)
    assert status["incident"]["message"].startswith("worker-1 was evicted from ")
    assert "saved" in user("logs", "job", "--rank", 1, "--round", 1).stdout


def test_a_pod_that_its_node_fails_with_no_exit_code_is_replaced(user):
    user.apply(manifest(replicas=2, restartPolicy="Never"))
    user.ranks(1, 2)
    shutdown = {"phase": "Failed", "reason": "Terminated", "message": "the node is shutting down"}
    name = user.pod(0)["metadata"]["name"]
    user.kube.patch(PODS, user.namespace, name, {"status": shutdown}, subresource="status")
    user.ranks(2, 2)
    status = user.finish()
    assert status["counts"] == counts(disruptions=1)
    assert "the node is shutting down" in status["incident"]["message"]


def test_a_pod_whose_deletion_never_finishes_does_not_hold_up_its_successor(user):
    user.apply(manifest(replicas=2, restartPolicy="Never"))
    user.ranks(1, 2)
    name = user.pod(1)["metadata"]["name"]
    user.kube.patch(
        PODS, user.namespace, name, {"metadata": {"finalizers": ["a.b/c"]}}, "strategic"
    )
    user.kube.delete(PODS, user.namespace, name)
    user.ranks(2, 2)
    assert user.kube.get(PODS, user.namespace, name)["metadata"]["finalizers"] == ["a.b/c"]
    user.kube.patch(PODS, user.namespace, name, {"metadata": {"finalizers": None}})


def test_the_end_of_a_replicas_output_outlives_its_pod(user):
    line = "seq 20000; echo last words of $RANK; exit $((RANK * 3))"
    policy = {"cleanPodPolicy": "All"}
    user.apply(in_busybox(line, policy=policy, restartPolicy="Never"))
    user.reaches("Succeeded")
    until(lambda: not user.pods(), pause=user.pause)
    said = user("logs", "job").stdout
    assert said.endswith("[rank 0] 20000\n[rank 0] last words of 0\n")
    assert "[rank 0] 1\n" not in said


@pytest.mark.slow
def test_a_container_with_no_command_runs_unwrapped_and_restarts_by_new_pods(user):
    # With no entrypoint in the image, the arguments are the command.
    pod = template({"args": [*ACTOR, "print('said', round_, rank); on_term(sys.exit)"]})
    user.apply(manifest(command=None, replicas=2, maxReplicas=3, template=pod))
    before = user.ranks(1, 2)
    status = user.says("runs unwrapped")
    assert {"type": "Supervised", "status": "False"}.items() <= status["conditions"][-1].items()
    assert "command" not in user.pod(0)["spec"]["containers"][0]
    user.tell(before[1], "sys.exit(7)")
    after = user.ranks(2, 2)
    assert {pod["metadata"]["annotations"]["paceline.dev/round"] for pod in user.pods()} == {"2"}
    for actor in after:
        assert actor["env"]["MASTER_ADDR"] == after[0]["env"]["PACELINE_POD_IP"]
        assert actor["env"]["PET_NNODES"] == actor["env"]["WORLD_SIZE"] == "2"
    incident = user.status()["incident"]
    assert (incident["rank"], incident["exitCode"]) == (1, 7)
    user.reaches("Running", round=2)
    user.evict(user.pod(0))
    user.ranks(3, 2)
    user("scale", "job", "--replicas", 3)
    user.ranks(4, 3)
    assert user.finish()["counts"] == counts(failures=1, disruptions=1, resizes=1)
    assert user("logs", "job", "--rank", 1).stdout == "".join(f"said {n} 1\n" for n in range(1, 5))


def test_the_command_flag_has_such_a_container_wrapped(user):
    job = manifest(command=None, image=BUSYBOX, template=template({"args": ["a b"]}))
    assert user.run(job, flags=["--command", "echo"]).stdout == "[rank 0] a b\n"
    assert "Supervised" not in [each["type"] for each in user.status()["conditions"]]


def test_an_unwrapped_group_does_not_start_until_all_of_it_has_a_node(user):
    job = manifest(command=None, template=template({"args": ACTOR}))
    job["spec"]["roles"]["master"] = {"template": template({"args": ACTOR})}
    job["spec"]["roles"]["worker"]["template"]["spec"]["schedulingGates"] = [{"name": "a.b/c"}]
    user.apply(job)
    user.says("worker-0: its pod cannot be scheduled")
    until(lambda: "Init:0/1" in user.kubectl("get", "pods", "-l", "paceline.dev/role=master"))
    user.run(in_busybox("true", "other"))  # time enough for the master to have started
    assert user.events() == []
    worker = next(pod for pod in user.pods() if "schedulingGates" in pod["spec"])
    user.kube.patch(
        PODS, user.namespace, worker["metadata"]["name"], {"spec": {"schedulingGates": None}}
    )
    user.ranks(1, 2)
    assert user.finish()["counts"] == counts()


@pytest.mark.parametrize(
    ("pod", "said"),
    [
        (
            template(
                {
                    "livenessProbe": {
                        "exec": {"command": ["test", "!", "-e", "/tmp/ill"]},
                        "periodSeconds": 1,
                    }
                }
            ),
            "probe failed",
        ),
        (template(activeDeadlineSeconds=5), "activeDeadlineSeconds"),
    ],
    ids=["probe", "deadline"],
)
def test_a_pod_that_breaks_its_own_limits_spends_the_budget(user, pod, said):
    user.apply(
        in_busybox("touch /tmp/ill; exec sleep 600", template=pod, policy={"backoffLimit": 0})
    )
    status = user.reaches("Failed")
    assert (said in status["message"], status["counts"]) == (True, counts(failures=1)), status


def test_a_credential_that_has_been_deleted_is_made_anew(user):
    user.apply(manifest())
    user.ranks(1, 1)
    user.kubectl("delete", "secret,pod", "-l", "paceline.dev/job=job")
    user.ranks(2, 1)
    assert user.finish()["counts"] == counts(disruptions=1)


def test_a_replacement_pod_starts_with_the_compiler_cache_of_the_evicted_pod(user):
    line = (
        "mkdir -p /tmp/torchinductor_me; cd /tmp/torchinductor_me; "
        "[ -e kernel ] || echo $PACELINE_ROUND > kernel; echo compiled in round `cat kernel`.; "
        "exec sleep 600"
    )
    user.apply(in_busybox(line))
    (first,) = user.running_pods()
    until(lambda: "keeps the compiler cache" in user("logs", "job").stdout, pause=1)
    user.evict(first)
    user.reaches("Running", round=2)
    printed = until(lambda: re.findall(r"in round \d\.", user("logs", "job", "--round", 2).stdout))
    assert printed == ["in round 1."]
