"""Runs some jobs with a release, and keeps what it has stored in stored/COMMIT for later ones.

export PYTHONPATH=.:tests:tests/support
python -m upgrade.keep COMMIT            on this machine
python -m upgrade.keep COMMIT CONTEXT    where its operator is installed
"""

import base64
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

from queue_objects import ours
from upgrade.releases import STORED, WORK, Release

from cluster_harness import BUSYBOX, ClusterUser
from harness import ROOT, SCRIPTS, User, manifest, scale_request, stop_controller, until
from paceline.home import Home
from paceline.kube.resources import CONFIG_MAPS, PODS

_STEPS = 'for n in 1 2 3; do echo "step $n/3 loss 0.$n"; done'
_WAIT = 'until [ -e finish ]; do sleep 0.1; done; echo "$GREETING $KEY"'
_SHARDS = """
import os, time
from paceline.train import Shards
for shard in Shards(range(5)):
    print("shard", shard, flush=True)
    while shard == 2 and not os.path.exists("finish"):
        time.sleep(0.1)
"""


def _jobs(**role):
    def job(name, line, **fields):
        return manifest(name, command=["sh", "-c", line], **role, **fields)

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}}
    key = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "a"}}}
    template = {"spec": {"containers": [{"name": "main", "env": [key]}]}}
    policy = {"backoffLimit": 1, "cleanPodPolicy": "None"}
    return [
        secret | {"stringData": {"a": "sesame"}},
        job("succeeded", _STEPS, replicas=2),
        job("failed", "echo 'ValueError: no good' >&2; exit 3", policy=policy),
        job("suspended", _WAIT),
        job("running", f"{_STEPS}; {_WAIT}", maxReplicas=2, template=template),
    ]


def _run(release, user, jobs):
    release(user, "apply", "-f", user.write("job.yaml", jobs))
    user.reaches("Running", "suspended")
    release(user, "suspend", "suspended")
    user.reaches("Running", "running")
    release(user, "restart", "running")
    user.reaches("Running", "running", round=2)
    more = scale_request("more", "running", replicas=2)
    release(user, "apply", "-f", user.write("more.yaml", [more]))
    user.request_reaches("Succeeded", "more")
    for name in ("succeeded", "failed", "suspended", "running"):
        user.reaches(name.title(), name)


def _locally(release, user):
    """Returns the files to keep."""
    user.env["GREETING"] = "open"
    release(user, "controller", "start", "--capacity", "cpu=1")
    jobs = _jobs()
    jobs[-1]["spec"]["roles"]["worker"]["resources"] = {"cpu": "500m"}
    _run(release, user, jobs)
    further = [manifest("queued", command=["sh", "-c", _WAIT], resources={"cpu": 1})]
    commands = [["get", name, "-o", "json"] for name in ("succeeded", "failed")]
    commands += [["logs", "succeeded"], ["logs", "failed"], ["get", "scalerequests", "-o", "json"]]
    queue = ours("Queue", "team", quota={"cpu": 4})
    further += [queue, manifest("shards", command=["python3", "-c", _SHARDS])]
    commands += [[verb, "failed", "-o", "json"] for verb in ("why", "report")]
    commands += [["get", "queues", "-o", "json"]]
    release(user, "apply", "-f", user.write("job.yaml", further))
    until(lambda: "shard 2" in release(user, "logs", "shards"))
    shown = {" ".join(command): release(user, *command) for command in commands}
    stop_controller(user.home)
    state = Path(Home(str(user.home)).state)
    logs = {str(path.relative_to(state)): path.read_text() for path in state.glob("jobs/*/logs/*")}
    files = {"state.sql": _dump(state / "state.db"), "logs.json": logs, "shown.json": shown}
    return files | {"checkpoint.json": _checkpoint(release, user)}


def _dump(database):
    """Of the submitter's surroundings, only what the jobs need is kept."""
    with contextlib.closing(sqlite3.connect(":memory:")) as copy:
        with contextlib.closing(sqlite3.connect(database)) as original:
            original.backup(copy)
        env = json.dumps({"PATH": f"{WORK}/bin:/usr/bin:/bin", "GREETING": "open"})
        inherited = json.dumps({"umask": 0o22, "limits": {"RLIMIT_CORE": 0}})
        changed = "json_set(submission, '$.env', json(?), '$.inherited', json(?))"
        copy.execute(f"UPDATE jobs SET submission = {changed}", [env, inherited])
        copy.execute("UPDATE settings SET value = 'an earlier boot' WHERE name = 'boot'")
        (version,) = copy.execute("PRAGMA user_version").fetchone()
        return "\n".join([*copy.iterdump(), f"PRAGMA user_version={version};", ""])


def _checkpoint(release, user):
    command = [sys.executable, SCRIPTS / "keeper.py", out := user.folder / "out"]
    subprocess.run(command, env=user.env | {"PYTHONPATH": str(release.package.parent)}, check=True)
    files = sorted(path for path in out.rglob("*") if path.is_file())
    return {str(p.relative_to(out)): base64.b64encode(p.read_bytes()).decode() for p in files}


def _on_a_cluster(release, user):
    _run(release, user, _jobs(image=BUSYBOX))
    kept = [
        user.kube.list(kind, user.namespace, "paceline.dev/uid") for kind in (CONFIG_MAPS, PODS)
    ]
    objects = {"jobs": user.jobs(), "configMaps": kept[0], "pods": kept[1]}
    for each in (each for listed in objects.values() for each in listed):
        each["metadata"].pop("managedFields", None)
    return {"cluster.json": objects}


def main(commit, context=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        release, home = Release(commit, folder / "release"), folder / "home"
        user = ClusterUser(context, home, folder) if context else User(home, folder)
        try:
            files = (_on_a_cluster if context else _locally)(release, user)
        finally:
            user.leave()
            stop_controller(home)
    (STORED / commit).mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=1) + "\n"
        text = text.replace(name, WORK).replace(user.namespace, "kept")
        for private in (str(ROOT), sys.base_prefix, f'"{os.uname().nodename}"'):
            assert private not in text, f"{file} would tell of this machine: {private}"
        (STORED / commit / file).write_text(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
