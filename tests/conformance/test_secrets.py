"""A job prints its Secrets and credentials. Only its own log may show them."""

import json

import pytest
from receiver import receiving

from harness import launched, manifest, scale_request, until
from paceline.kube.resources import CONFIG_MAPS, EVENTS

# Each holds this, in no form that a shape or a fragment would give away.
LEAK = "leak"
FROM_SECRET = {"envFrom": [{"secretRef": {"name": "all"}}]}

SCRIPT = """
import json, os, sys, time, urllib.parse
from paceline.train import Shards, supervisor_client

values = [os.environ[name] for name in ("PLAIN", "ONE", "HF_TOKEN")]
values.append(os.environ["INDEX"].split(":")[2].split("@")[0])
values.append(open(sys.argv[1]).read())
said = f"{json.dumps(values)} {urllib.parse.quote(values[0])}"
shards = Shards(["good", "bad"], max_failures=0)
for shard in shards:
    if shard == "bad":
        shards.fail(said)
while not os.path.exists("go"):
    supervisor_client.tell("progress", step=50, metrics={values[0]: 1.0, "x" * 55 + values[1]: 2.0})
    time.sleep(0.2); "WIDE leak by key ref"
print("x" * 20000 + values[0])
print("z" * 990 + values[0], *values, sep="\\n", file=sys.stderr)
raise MemoryError("out of memory: " + said)
""".replace("WIDE", " " * 135)


def secret(name, **values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}


def pod(main=None, **rest):
    return {"spec": {"containers": [{"name": "main", **(main or {})}], **rest}}


def shown(user, name="job"):
    """All that Paceline tells or stores about a job, but for its manifest and its own log."""
    texts = [json.dumps(user.status(name))]
    texts += [user(verb, name, "-o", "json").stdout for verb in ("why", "report")]
    if hasattr(user, "kube"):
        texts += [
            json.dumps(user.kube.list(kind, user.namespace)) for kind in (CONFIG_MAPS, EVENTS)
        ]
        texts += [json.dumps(each["status"]) for each in user.pods(name)]
        log = user.kubectl("-n", "paceline-system", "logs", user.leader()["metadata"]["name"])
        texts += [line for line in log.splitlines() if user.namespace in line]
    else:
        texts += [log.read_text() for log in user.home.glob("hosts/*/controller.log")]
    return "\n".join(texts)


def test_no_value_shows_outside_the_jobs_log(user):
    by_key = {"name": "ONE", "valueFrom": {"secretKeyRef": {"name": "one", "key": "k"}}}
    mounts = [{"name": "file", "mountPath": "/keys"}]
    template = pod(
        FROM_SECRET | {"env": [by_key], "volumeMounts": mounts},
        volumes=[{"name": "file", "secret": {"secretName": "file"}}],
    )
    env = {"HF_TOKEN": "leak-by-name", "INDEX": "https://me:leak-in-url@a.invalid"}
    user.write("train.py", SCRIPT)
    command = ["python", "train.py", "/keys/pem"]
    user.apply(
        secret("all", PLAIN='leak "by" envFrom', MODE="memory", DEBUG="1"),
        secret("one", k="leak by key ref"),
        secret("file", pem="leak, first line\nleak, second line\n"),
        manifest(command=command, env=env, template=template, policy={"backoffLimit": 0}),
    )
    until(lambda: '"***": 1' in json.dumps(user.status()), user.status, pause=user.pause)
    stacks = until(lambda: "time.sleep" in (said := user("stacks", "job").stdout) and said)
    assert LEAK not in stacks + json.dumps(user.status())
    user.write("go", "")
    status = user.reaches("Failed")
    assert 'out of memory: ["***", "***", "***", "***", "***\\n"] ***' in status["message"]
    if hasattr(user, "kube"):  # an Event is written after the status
        until(lambda: "out of memory" in user.kubectl("events", "--for", "pacelinejob/job"))
    assert LEAK not in shown(user)
    assert "leak by key ref" in user("logs", "job").stdout


def test_a_launcher_masks_its_workers_secrets_and_a_scale_request_its_own(user):
    line = "until [ -e go ]; do sleep 0.1; done; ssh job-worker-0 'echo denied $PLAIN >&2; exit 4'"
    sizes = {"replicas": 1, "minReplicas": 1, "maxReplicas": 2}
    job = launched(["sh", "-c", line], framework="horovod", template=pod(FROM_SECRET), **sizes)
    job["spec"]["runPolicy"] = {"backoffLimit": 0}
    user.apply(secret("all", PLAIN="leak of a worker"), job)
    user.reaches("Running")
    user.apply(scale_request("more", add=1, script="ssh job-worker-0 'echo no $PLAIN'; exit 1"))
    assert user.request_reaches("Failed", "more")["message"].endswith("no ***")
    user.write("go", "")
    assert "denied ***" in user.reaches("Failed")["message"]
    assert LEAK not in shown(user)


def test_an_init_containers_secret_is_not_shown(user):
    fails = {"name": "fetch", "command": ["sh", "-c", "echo denied $PLAIN >&2; exit 4"]}
    template = pod(initContainers=[fails | FROM_SECRET])
    job = manifest(command=["true"], template=template, policy={"backoffLimit": 0})
    user.apply(secret("all", PLAIN="leak of an init container"), job)
    assert (
        "init container fetch of worker-0 exited with code 4" in user.reaches("Failed")["message"]
    )
    assert LEAK not in shown(user)
    assert "denied leak" in (done := user("logs", "job")).stdout + done.stderr


@pytest.mark.cluster
def test_an_unwrapped_container_is_quoted_only_if_its_credentials_can_be_masked(user):
    from cluster_harness import in_busybox

    def unwrapped(name, **main):
        main["args"] = ["sh", "-c", "echo denied $PLAIN $HF_TOKEN; exit 4"]
        return in_busybox("", name, command=None, template=pod(main), policy={"backoffLimit": 0})

    named = unwrapped("named", env=[{"name": "HF_TOKEN", "value": "leak-by-name"}])
    user.apply(secret("all", PLAIN="leak unwrapped"), unwrapped("job", **FROM_SECRET), named)
    assert "code 4: its output may hold a Secret" in user.reaches("Failed")["message"]
    assert "code 4: denied ***" in user.reaches("Failed", "named")["message"]
    assert LEAK not in shown(user) + json.dumps(user.status("named"))
    assert "denied leak unwrapped" in user("logs", "job").stdout


@pytest.mark.local
def test_a_notice_has_neither_a_secret_nor_the_submitters_credentials(owner):
    line = "echo 401 for https://a.invalid/$PLAIN/$WANDB_API_KEY >&2; exit 1"
    job = manifest(
        command=["sh", "-c", line], template=pod(FROM_SECRET), policy={"backoffLimit": 0}
    )
    with receiving() as hook:
        owner("controller", "start", "--webhook-file", "-", input=hook.url + "\n")
        env = {"WANDB_API_KEY": "leak-inherited"}
        owner.run(secret("all", PLAIN="leak-of-a-secret"), job, env=env, code=1)
        until(lambda: "https://a.invalid/***/***" in json.dumps(hook.bodies), lambda: hook.bodies)
    assert LEAK not in json.dumps(hook.bodies) + shown(owner)
