"""Whatever an earlier release has stored opens whole. `keep.py` adds a release."""

import base64
import contextlib
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from upgrade.releases import STORED, WORK, lost

from harness import SCRIPTS
from paceline.api.history import History
from paceline.api.manifest import Job
from paceline.api.status import Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.replicas.pod_info import read_pod
from paceline.client.kubernetes.transcript import Transcript
from paceline.home import Home


def kept(name):
    found = sorted(STORED.glob(f"*/{name}"))
    assert found
    return pytest.mark.parametrize("path", found, ids=lambda path: path.parent.name)


def unpack(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@kept("state.sql")
def test_a_state_folder_shows_the_same_and_its_jobs_go_on(path, owner):
    def read(name):
        return (path.parent / name).read_text().replace(WORK, str(owner.folder))

    owner.namespace, home = "kept", Home(str(owner.home))
    (owner.folder / "bin").mkdir()
    (owner.folder / "bin/python3").symlink_to(Path(sys.executable).resolve())
    unpack({k: v.encode() for k, v in json.loads(read("logs.json")).items()}, Path(home.state))
    with contextlib.closing(sqlite3.connect(home.database)) as database:
        database.executescript(read("state.sql"))
        query = "SELECT manifest, requests, body FROM jobs JOIN statuses USING (uid)"
        rows = [list(map(json.loads, row)) for row in database.execute(query)]
    for job, requests, status in rows:
        assert not lost(job, Job.model_validate(job).dump())
        assert not lost(requests, Requests.load(requests).dump())
        assert not lost(status, Status.load(status).dump())

    for command, was in json.loads(read("shown.json")).items():
        parse = json.loads if command.endswith("json") else str.splitlines
        changed = lost(parse(was), parse(owner(*command.split()).stdout))
        worded = (".action:", ".advice:", ".notes[")  # not stored; each release has its own words
        assert [each for each in changed if not each.startswith(worded)] == []

    # To the controller, the machine has been restarted since, so what was live is suspended.
    live = {j["metadata"]["name"]: s for j, _, s in rows if "completionTime" not in s}
    assert live.keys() >= {"running", "queued", "suspended", "shards"}
    owner.write("finish", "")
    for name in live:
        owner.call("command", namespace="kept", name=name, kind="Resume", fields={})
    for name, was in live.items():
        status = owner.reaches("Succeeded", name)
        counts = was["counts"]
        counts["disruptions"] += was["phase"] == "Running"
        assert (status["round"], status["counts"]) == (was["round"] + 1, counts)
    assert owner("logs", "running").stdout.count("open sesame") == 2
    printed = owner("logs", "shards").stdout.splitlines()
    assert sorted(line[-1] for line in printed if "shard " in line) == list("012234")


@kept("cluster.json")
def test_a_clusters_objects_are_read_whole(path):
    objects = json.loads(path.read_text())
    jobs = {each["metadata"]["name"]: each for each in objects["jobs"]}
    for job in jobs.values():
        spec = {field: value for field, value in job["spec"].items() if field != "scale"}
        assert not lost(spec, job_object.read_job(job).spec.dump())
        assert not lost(job["status"], job_object.status_of(job, Status.load(job["status"])))
    requests = job_object.read_requests(jobs["running"])
    assert requests.sizes == {"worker": 2}
    assert requests.restart == jobs["running"]["status"]["ledger"]["restart"] != ""

    pods = {(each.job_uid, each.slot[1]): each for each in map(read_pod, objects["pods"])}
    running, failed = (jobs[name]["metadata"]["uid"] for name in ("running", "failed"))
    assert all(pods[running, index].credential for index in (0, 1))
    assert [(each.code, each.tail) for each in pods[failed, 0].result.exits] == [
        (3, "ValueError: no good\n")
    ]

    said = set()
    for each in objects["configMaps"]:
        for tail in (text for key, text in each["data"].items() if key.startswith("tail.")):
            (transcript := Transcript("worker", "0")).end_with(tail)
            said |= {(line.round, line.source, line.text) for line in transcript.take()}
        if (record := conventions.record_in(each)) and "rounds" in record:
            assert not lost(record, History.load(record).dump())
    assert {(1, "1", b"step 3/3 loss 0.3"), (2, "0", b"ValueError: no good")} <= said


@kept("checkpoint.json")
def test_training_goes_on_from_a_checkpoint(path, tmp_path):
    unpack({k: base64.b64decode(v) for k, v in json.loads(path.read_text()).items()}, tmp_path)
    printed = subprocess.check_output([sys.executable, SCRIPTS / "keeper.py", tmp_path])
    reached = json.loads(printed.splitlines()[-1])
    # Six steps against a gradient of 1, with a momentum of a half.
    assert reached["weight"] == -sum(2 - 0.5**step for step in range(6))
    assert (reached["source"], len(set(reached["seen"]))) == ("disk", 6)


def test_renamed_fields_of_a_status_keep_their_keys():
    """The stored jobs have no helper, hang or single restart, so these keys are listed here."""
    time = "2027-01-01T00:00:00.000000Z"
    incident = {"kind": "failure", "reason": "Error", "message": "no good"}
    turn = {"version": 1, "incarnation": 2, "since": time, "standing": "held"}
    group = {"members": {"worker": "0"}, "incarnation": 1, "port": 1, "since": time}
    group |= {"turns": {"worker-0": turn | {"again": True, "young": 2}}, "suspicion": incident}
    group |= {"shock": incident, "shockVersion": 1, "probe": {"id": "1", "since": time}}
    ledger = {"interlude": "Scaling", "youngRounds": 3, "accounted": ["worker-0.1"]}
    ledger |= {"setbacks": 1, "setback": "why", "tally": {"began": time, "strikes": [["a", "b"]]}}
    ledger["helpers"] = {"aide": {"begun": True, "spent": 4, "young": 1, "mishap": "why"}}
    stored = {"group": group, "ledger": ledger}
    assert not lost(stored, Status.load(stored).dump())
