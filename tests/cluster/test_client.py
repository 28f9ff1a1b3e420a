"""The commands against a real API server, with only the rights of the role for users.

Jobs are suspended, and nothing here depends on whether an operator is at work on them.
"""

import base64
import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import forked_command
import pytest

from cluster_harness import ClusterUser
from harness import TIMEOUT, until
from paceline.backends.kubernetes import conventions
from paceline.installation.crds.job import crd
from paceline.installation.manifests.rbac import of_users
from paceline.installation.manifests.template import fill

PACELINE = str(Path(sys.executable).parent / "paceline")


def kubectl(*words, given=None):
    command = ["kubectl", *words, *(["-f", "-"] if given else [])]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": items}


def job(name, labels=None, **role):
    role = {"image": "localhost/none:0", "command": ["true"]} | role
    return {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {"roles": {"worker": role}, "runPolicy": {"suspend": True}},
    }


def data(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


class Editor:
    def __init__(self, folder, config, namespace):
        self.folder, self.config, self.namespace = folder, config, namespace
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("PACELINE_")} | {
            "KUBECONFIG": str(config),
            "PACELINE_CONTEXT": "editor",
            "PACELINE_HOME": str(folder / ".home"),
        }

    def __call__(self, *words, code=0, given=None):
        done = forked_command.run(
            [PACELINE, *map(str, words), *(["-f", "-"] if given else [])],
            input=given if isinstance(given, str) else json.dumps(given, indent=1),
            env=self.env,
            cwd=self.folder,
            timeout=TIMEOUT,
            preload=ClusterUser.preload,
        )
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr and "Unclosed" not in done.stderr, done.stderr
        assert not (self.folder / ".home").exists()
        return done

    def start(self, *words):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([PACELINE, *words], env=self.env, cwd=self.folder, **options)

    def kubectl(self, *words, given=None):
        return kubectl("-n", self.namespace, *words, given=given)

    def stored(self, *words):
        text = self.kubectl("get", *words, "--ignore-not-found", "-o", "json")
        return json.loads(text) if text else None

    def code_of(self, name):
        found = self.stored("secrets", "-l", f"{conventions.JOB}={name}") or {"items": []}
        return [each for each in found["items"] if conventions.ARCHIVE_KEY in each["data"]]


def remove_namespace(namespace):
    # A namespace is emptied only after some seconds, and a job that is left stops `uninstall`.
    kubectl("-n", namespace, "delete", "pj", "--all", "--timeout=120s")
    kubectl("delete", "namespace", namespace, "--wait=false")


@pytest.fixture(scope="module")
def account(tmp_path_factory):
    namespace, definition = f"client-{uuid.uuid4().hex[:8]}", crd()
    name = f"crd/{definition['metadata']['name']}"
    if not kubectl("get", name, "--ignore-not-found"):
        kubectl("apply", "--server-side", given=definition)
        kubectl("wait", name, "--for=condition=Established")
    kubectl("create", "namespace", namespace)
    role = fill(of_users(), namespace, {"serve": []})[-1] | {
        "kind": "Role",
        "metadata": {"name": "editor"},
    }
    kubectl("-n", namespace, "create", given=listed(role, data("ServiceAccount", "editor")))
    whose = f"--serviceaccount={namespace}:editor"
    kubectl("-n", namespace, "create", "rolebinding", "editor", "--role=editor", whose)
    config = json.loads(kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
    token = kubectl("-n", namespace, "create", "token", "editor")
    config["users"].append({"name": "editor", "user": {"token": token}})
    admin = config["contexts"][0]["context"]
    with socket.socket() as unheard:  # bound, so that nothing else is behind its port
        unheard.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{unheard.getsockname()[1]}"
        config["clusters"].append({"name": "down", "cluster": {"server": server}})
        config["contexts"] = [
            {"name": "admin", "context": admin},
            {"name": "editor", "context": admin | {"user": "editor", "namespace": namespace}},
            {"name": "down", "context": {"cluster": "down"}},
        ]
        path = tmp_path_factory.mktemp("kube") / "config"
        path.write_text(json.dumps(config))
        yield path, namespace
    remove_namespace(namespace)


@pytest.fixture
def editor(account, tmp_path):
    return Editor(tmp_path, *account)


def test_apply_creates_updates_and_replaces(editor):
    assert editor("apply", given=job("plain")).stdout == "plain created\n"
    first = editor.stored("pj", "plain")
    assert first["spec"]["scale"] == {"worker": 1}
    printed = editor("get", "plain", "-o", "yaml").stdout
    assert editor("apply", given=printed).stdout == "plain unchanged\n"
    assert editor("apply", given=job("plain", replicas=2)).stdout == "plain configured\n"
    assert editor.stored("pj", "plain")["spec"]["scale"] == {"worker": 2}
    refusal = editor("apply", "--image", "other:1", given=job("plain"), code=2).stderr
    assert "spec.roles.worker.image: cannot change" in refusal
    assert "choose another name" in editor("run", given=job("plain"), code=2).stderr
    done = editor("apply", "--replace", "--image", "other:1", given=job("plain"))
    assert done.stdout == "plain replaced\n"
    second = editor.stored("pj", "plain")
    assert second["metadata"]["uid"] != first["metadata"]["uid"]
    assert second["spec"]["roles"]["worker"]["image"] == "other:1"


def test_a_job_written_with_kubectl_can_be_updated(editor):
    written = job("bare", command=["torchrun", "--nproc-per-node=2", "a.py"])
    editor.kubectl("apply", given=written)
    assert editor("apply", given=written).stdout == "bare unchanged\n"
    written["spec"]["priority"] = 5
    assert editor("apply", given=written).stdout == "bare configured\n"


def test_a_size_lasts_until_replicas_changes(editor):
    elastic = job("elastic", replicas=2, minReplicas=1, maxReplicas=4)
    editor("apply", given=elastic)
    assert "can have 1 to 4" in editor("scale", "elastic", "--replicas", 5, code=2).stderr
    assert editor("scale", "elastic", "--replicas", 3).stdout == "elastic scaled to 3\n"
    editor.kubectl("annotate", "pj", "elastic", f"{conventions.RESTART}=token")
    elastic["spec"]["priority"] = 1
    editor("apply", given=elastic)
    stored = editor.stored("pj", "elastic")
    assert conventions.sizes(stored) == {"worker": 3}
    assert stored["metadata"]["annotations"][conventions.RESTART] == "token"
    elastic["spec"]["roles"]["worker"]["replicas"] = 1
    editor("apply", given=elastic)
    assert editor.stored("pj", "elastic")["spec"]["scale"] == {"worker": 1}


def test_resume_restart_and_suspend(editor):
    editor("apply", given=job("steered", resources={"example.com/none": 1}))
    assert "is suspended" in editor("restart", "steered", code=2).stderr
    editor("resume", "steered")
    assert editor("restart", "steered").stdout == "steered restarted\n"
    editor("suspend", "steered")
    stored = editor.stored("pj", "steered")
    assert stored["spec"]["runPolicy"]["suspend"]
    assert conventions.RESTART in stored["metadata"]["annotations"]


def test_what_the_server_refuses_in_the_last_document_creates_nothing(editor):
    secret, good = data("Secret", "token", stringData={"a": "b"}), job("good")
    refusal = editor("apply", given=listed(secret, good, job("bad", {"a": "b c"})), code=2).stderr
    assert "<stdin>:" in refusal and "metadata.labels" in refusal
    refusal = editor("apply", given=listed(secret, good, data("ConfigMap", "B_")), code=2).stderr
    assert '"B_"' in refusal
    done = editor("apply", "--dry-run", "-o", "json", given=listed(secret, good))
    assert json.loads(done.stdout)["items"][0]["replicas"][0]["command"] == ["true"]
    assert not editor.stored("pj/good", "secret/token")
    editor("apply", given=listed(secret, good))
    assert editor.stored("secret", "token")["data"] == {"a": "Yg=="}


def test_code_goes_with_its_job(editor):
    def shipped():
        stored = editor.stored("pj", "coded")["metadata"]
        secret = editor.stored("secret", stored["annotations"][conventions.WORKDIR])
        assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [stored["uid"]]
        packed = io.BytesIO(base64.b64decode(secret["data"][conventions.ARCHIVE_KEY]))
        with tarfile.open(fileobj=packed) as tar:
            return tar.extractfile("train.py").read()

    script, apply = editor.folder / "train.py", ("apply", "--workdir", ".")
    script.write_text("one")
    editor(*apply, given=job("coded"))
    assert editor(*apply, given=job("coded")).stdout == "coded unchanged\n"
    editor(*apply, "--replace", given=job("coded"))
    editor("apply", given=job("coded", replicas=2))
    assert shipped() == b"one"
    script.write_bytes(noise := os.urandom(760 << 10))
    assert "--replace" in editor(*apply, given=job("coded"), code=2).stderr
    editor(*apply, "--replace", given=job("coded"))
    assert shipped() == noise
    assert editor("delete", "coded", "--force").stdout == "coded deleted\n"
    assert not editor.stored("pj", "coded")
    until(lambda: not editor.code_of("coded"))


def test_code_is_not_left_behind_by_a_job_that_is_refused_after_all(editor):
    # Each of the two passes its dry run, and only one fits.
    namespace = f"{editor.namespace}-quota"
    kubectl("create", "namespace", namespace)
    try:
        editor.namespace = namespace
        hard = {"count/pacelinejobs.paceline.dev": "1"}
        editor.kubectl("create", given=data("ResourceQuota", "jobs", spec={"hard": hard}))
        until(lambda: editor.stored("quota", "jobs").get("status", {}).get("used"))
        (editor.folder / "train.py").write_text("code")
        flags = ["--context", "admin", "-n", namespace, "--workdir", "."]
        done = editor("apply", *flags, given=listed(job("first"), job("second")), code=1)
        assert "exceeded quota" in done.stderr
        until(lambda: not editor.code_of("second"))
        assert editor.code_of("first")
    finally:
        remove_namespace(namespace)


def test_a_script_takes_nothing_of_this_machine_along(editor):
    (editor.folder / "train.py").write_text("pass")
    flags = ["--image", "localhost/none:0", "--workdir", ".", "--nnodes", 2]
    name = editor("run", "-d", *flags, "train.py").stdout.strip()
    role = editor.stored("pj", name)["spec"]["roles"]["worker"]
    editor.kubectl("delete", "pj", name, "--wait=false")
    assert name.startswith("train-")
    assert (role["command"], role["env"], role["replicas"]) == (["python", "-u", "train.py"], {}, 2)


def test_get_selects_and_watches_and_a_wait_ends_with_its_job(editor):
    editor("apply", given=job("one", {"set": "watched"}))
    everywhere = editor("get", "--context", "admin", "-A", "-l", "set=watched", "-o", "wide").stdout
    assert [editor.namespace, "one"] in [line.split()[:2] for line in everywhere.splitlines()]
    waiting, watching = editor.start("wait", "one"), editor.start("get", "-w", "-l", "set=watched")
    try:
        assert [watching.stdout.readline().split()[0] for _ in range(2)] == ["NAME", "one"]
        editor("apply", given=job("two", {"set": "watched"}))
        assert any(line.startswith("two ") for line in watching.stdout)
        assert "timed out; one is" in editor("wait", "one", "--timeout", 0.1, code=1).stderr
        editor("delete", "one")
        assert "error: one " in waiting.communicate()[0]
        assert waiting.returncode == 1
    finally:
        for process in (waiting, watching):
            process.kill()
            process.wait()


def test_the_tails_of_pods_that_are_gone_are_merged_by_time(editor):
    editor("apply", given=job("ended"))
    stamp = "2026-01-01T00:00:0{}.000000Z [rank {}, round {}] {}\n".format
    tails = {
        "version": conventions.RECORD_VERSION,
        "tail.worker.0.a": stamp(1, 0, 1, "first") + stamp(3, 0, 2, "third"),
        "tail.worker.1.b": stamp(2, 1, 1, "second"),
    }
    record = data("ConfigMap", conventions.own_name(editor.stored("pj", "ended")), data=tails)
    editor.kubectl("apply", "--server-side", "--force-conflicts", given=record)
    done = editor("logs", "ended")
    assert done.stdout == "[rank 0] first\n[rank 1] second\n[rank 0] third\n"
    assert "only the end of the output of worker-0, worker-1 is shown" in done.stderr
    assert editor("logs", "ended", "--rank", 0, "--round", 2).stdout == "third\n"


@pytest.mark.parametrize(
    ("words", "given", "code", "said"),
    [
        ("get --context nowhere", None, 2, "there is no context nowhere"),
        ("get --context down", None, 1, "cannot reach the cluster at https://127.0.0.1"),
        ("get -n kube-system", None, 1, "ask an administrator"),
        ("get -n ..", None, 2, "-n: '..' is not allowed"),
        ("logs nothing", None, 2, "there is no job 'nothing'"),
        ("delete ../x", None, 2, "there is no job '../x'"),
        ("get x --context admin -n nowhere", None, 2, "there is no namespace nowhere"),
        ("apply --context admin -n nowhere", job("x"), 2, "there is no namespace nowhere"),
        ("apply --mount /a=.", job("x"), 2, "--mount is for jobs on this machine"),
        ("apply --ignore-resources", job("x"), 2, "--ignore-resources is for jobs on this"),
        ("validate --context nowhere", job("x", image=None), 2, "pass --image"),
        ("validate --context nowhere", job("x", command=None), 0, "x is valid"),
        ("run train.py", None, 2, "pass --image"),
        ("run --image i --workdir nowhere train.py", None, 2, "there is no such directory"),
        ("run --image i --name My_Job train.py", None, 2, '--name: "My_Job" is not allowed'),
        ("controller status", None, 2, "unset PACELINE_CONTEXT"),
    ],
)
def test_what_is_wrong_is_named(editor, words, given, code, said):
    done = editor(*words.split(), given=given, code=code)
    assert said in done.stdout + done.stderr
