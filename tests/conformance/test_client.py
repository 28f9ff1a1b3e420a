"""`paceline.Client`, and the commands whose work differs by back end: `exec` and `get -w`."""

import json
import os
import pickle
import re
import sys
import threading

import pexpect
import pytest

import paceline
from harness import ACTOR, ROOT, TIMEOUT, manifest, until


@pytest.fixture
def client(user, monkeypatch):
    monkeypatch.chdir(user.folder)
    for name in os.environ.keys() - user.env.keys():
        monkeypatch.delenv(name)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)
    with paceline.Client(namespace=user.namespace) as client:
        yield client


def test_a_job_from_submission_to_deletion(user, client):
    says = "print('lr', env['LR'], end=''); sys.stdout.flush(); print(' é', flush=True)"
    file = user.file([manifest(maxReplicas=2, command=[*ACTOR, says], policy={"backoffLimit": 0})])
    changes = {"spec.roles.worker.env.LR": 0.1, "metadata.labels.sweep": "lr"}
    everything = client.watch(selector="sweep in (lr, size)")
    job = client.submit(file, name="one", overrides=changes)
    assert next(everything).uid == job.uid
    with pytest.raises(paceline.InputError, match="choose another name"):
        client.submit(file, name="one")

    assert client.wait(job, "Running", timeout=TIMEOUT).roles["worker"].active == 1
    assert [each.name for each in client.list("sweep=lr")] == ["one"]
    assert client.list("sweep!=lr") == []
    assert client.why("one").cause.kind == "Healthy"
    line = next(client.logs(job, follow=True, rank=0))
    assert (line.text, line.rank, line.replica, line.round) == ("lr 0.1 é", 0, "worker-0", 1)

    held = threading.active_count(), len(os.listdir("/dev/fd"))
    for _ in range(10):
        with pytest.raises(paceline.WaitTimeoutError, match="one is Running"):
            client.wait(job, timeout=0.01)
    until(lambda: threading.active_count() <= held[0] + 2, "the threads of those waits to end")
    until(lambda: len(os.listdir("/dev/fd")) <= held[1] + 4, "their connections to close")

    with pytest.raises(paceline.InputError, match="out of range"):
        client.scale(job, 3)
    client.scale(job, 2)
    assert next(each for each in client.watch(job) if each.roles["worker"].active == 2).resizes == 1
    # It has made steps at the new size, so its error is no reason to go back to the old size.
    steps = "print('step 1'); print('step 2')"
    user.tell(user.ranks(2, 2, "one")[1], f"{steps}; raise KeyError('no such key')")
    assert list(client.watch(job))[-1].finished
    with pytest.raises(paceline.JobFailedError, match="one Failed") as failure:
        client.wait(job)
    assert pickle.loads(pickle.dumps(failure.value)).job.exit_code == 1
    why = client.why(job)
    assert (why.cause.rank, why.cause.exit_code) == (1, 1)
    assert "no such key" in why.trace
    assert "KeyError: 'no such key'" in [each.text for each in client.logs("one", rank=1, round=2)]

    # A handle stands for its own job, and never for a later one of the same name.
    again = client.submit(file, name="one", overrides={"spec.runPolicy.suspend": True})
    assert next(each for each in everything if each.deleted).uid == job.uid
    with pytest.raises(paceline.NotFoundError, match="another job has its name"):
        client.suspend(job)
    client.delete(job)
    assert client.wait("one", "Suspended", timeout=TIMEOUT).uid == again.uid
    client.delete("one")
    with pytest.raises(paceline.NotFoundError):
        client.get("one")
    client.close()
    with pytest.raises(paceline.PacelineError, match="closed"):
        client.list()


def test_exec_has_the_replicas_variables_folder_and_life(user):
    user.apply(manifest(replicas=2, env={"LR": "0.1"}, policy={"gracePeriodSeconds": 1}))
    user.start("get", "job", "-w")
    actor = user.ranks(1, 2)[1]

    line = (
        'echo "$LR $RANK $MASTER_PORT $PACELINE_SUPERVISOR|$1"; pwd -P; cat; echo bad >&2; exit 7'
    )
    words = ["--replica", "worker-1", "--", "sh", "-c", line, "sh", "a b;$x"]
    done = user("exec", "job", *words, input="fed\n", code=7)
    assert done.stdout == f"0.1 1 {actor['env']['MASTER_PORT']} |a b;$x\n{actor['cwd']}\nfed\n"
    assert done.stderr == "bad\n"
    assert "cannot run nope" in user("exec", "job", "nope", "-la", code=127).stderr
    refusal = user("exec", "job", "--replica", "worker-2", "true", code=2).stderr
    assert "try worker-0, worker-1" in refusal

    program, *arguments = user.argv("exec", "job")
    env = user.env | {"SHELL": "/bin/sh"}
    with pexpect.spawn(program, arguments, env=env, dimensions=(31, 97), timeout=TIMEOUT) as shell:
        shell.sendline('until [ "$(stty size)" = "31 97" ]; do sleep 0.1; done; echo rank=$RANK')
        shell.expect("rank=0")
        shell.sendline("sh -c 'echo sleeps=$RANK; exec sleep 1000'")
        shell.expect("sleeps=0")
        shell.sendintr()
        shell.sendline("echo code=$?; sleep 1000")
        shell.expect("code=130")
        user("delete", "job")
        shell.expect(pexpect.EOF)
    assert shell.exitstatus in (1, 137)  # 1 if a pod goes before it has told the code
    until(lambda: " Deleted " in user.printed(), user.printed)


@pytest.mark.local
def test_a_builder_and_a_dict_of_another_format(user, client):
    base = paceline.JobBuilder("built", framework="generic").command("sh", "-c", "printf 'a\\rb'")
    assert client.wait(client.submit(base), timeout=TIMEOUT).exit_code == 0
    assert [line.text for line in client.logs("built")] == ["b"]

    container = {"name": "pytorch", "image": "none", "command": ["sh", "-c", "echo $LR"]}
    foreign = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": "theirs", "namespace": f"{user.namespace}-other"},
        "spec": {
            "runPolicy": {"suspend": True},
            "pytorchReplicaSpecs": {"Master": {"template": {"spec": {"containers": [container]}}}},
        },
    }
    before, roaming = json.dumps(foreign), paceline.Client()
    path = "spec.pytorchReplicaSpecs.Master.template.spec.containers.pytorch.env.LR"
    job = roaming.submit(foreign, overrides={path: 3})
    assert json.dumps(foreign) == before
    roaming.wait(roaming.resume(job), timeout=TIMEOUT)
    assert [line.text for line in roaming.logs(job, rank=0)] == ["3"]
    assert job.uid in [each.uid for each in client.list(all_namespaces=True)]

    for wrong, said in [
        (manifest(replcas=2), "did you mean replicas"),
        (manifest(env={"A": {1}}), "only plain data"),
        (base.to_yaml(), "not a file name"),
        ([base, manifest()], "the input has 2"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(paceline.InputError, match=said):
            client.submit(wrong)


@pytest.mark.local
def test_the_manuals_example(user):
    example, *_ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text(), re.S
    )
    user.write("train.py", "import os; assert os.environ['LR'] == '0.1', 'diverged'; print('done')")
    done = user.execute([sys.executable, "-c", example], env=user.env, cwd=user.folder)
    assert re.fullmatch(r"lr-0 done\nlr-1 .*diverged.*\n", done.stdout), done.stdout + done.stderr
