"""Bursts of jobs, finished jobs, and the limits on what is stored."""

import json
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

from harness import ACTOR, manifest, scale_request, stop_controller, until
from paceline.backends.standalone.daemon import MAX_LOG_BYTES
from paceline.backends.standalone.resources import JOBS_AT_ONCE
from paceline.backends.standalone.scale_requests import FINISHED_KEPT
from paceline.home import Home


def short(name, line="echo output of $PACELINE_JOB", **options):
    return manifest(name, framework="generic", command=["sh", "-c", line], **options)


def unfinished(user):
    return user.call("list", namespace=None, unfinished=True)["items"]


def run_in_turn(user, *jobs):
    for job in jobs:
        submission = {"cwd": str(user.folder), "env": user.env}
        job["metadata"]["namespace"] = user.namespace
        user.call("submit", id=job["metadata"]["name"], jobs=[job], submission=submission)
        until(lambda: not unfinished(user))


def test_a_burst_starts_a_few_at_a_time_and_holds_up_no_recovery(owner):
    owner.apply(manifest(framework="generic", command=ACTOR, spec={"warmStart": False}))
    (rank,) = owner.ranks(1, 1)
    owner.reaches("Running")
    gate = {"name": "gate", "command": ["sh", "-c", "until [ -e open ]; do sleep 0.2; done"]}
    template = {"spec": {"initContainers": [gate], "containers": [{"name": "main"}]}}
    names = [f"short-{n}" for n in range(JOBS_AT_ONCE + 6)]
    applied = owner.apply(*(short(name, template=template) for name in names), flags=["-o", "json"])
    statuses = [job["status"] for job in json.loads(applied.stdout)["items"]]
    assert [status["phase"] for status in statuses] == ["Starting"] * JOBS_AT_ONCE + ["Queued"] * 6
    assert {status["reason"] for status in statuses[JOBS_AT_ONCE:]} == {"WaitingInLine"}
    os.kill(rank["supervisor"], signal.SIGKILL)
    owner.reaches("Running", round=2)
    owner.write("open", "")
    assert [owner.reaches("Succeeded", name)["round"] for name in names] == [1] * len(names)


def test_a_large_submission_is_answered_before_its_jobs_are_reconciled(owner):
    jobs = [short(f"job-{n}", policy={"suspend": True}) for n in range(JOBS_AT_ONCE + 51)]
    applied = json.loads(owner.apply(*jobs, flags=["-o", "json"]).stdout)["items"]
    assert {job["status"]["reason"] for job in applied} == {"Created"}
    until(lambda: {job["status"]["phase"] for job in owner.jobs()} == {"Suspended"})


def test_a_finished_job_is_the_same_to_a_later_controller(owner):
    run_in_turn(owner, short("one"), short("two", "exit 3", policy={"backoffLimit": 0}))
    owner.apply(short("resting", policy={"suspend": True}))
    before = owner.jobs()
    stop_controller(owner.home)
    assert owner.jobs() == before == [owner.job(name) for name in ("one", "two", "resting")]
    assert owner.call("status")["jobs"] == 3
    rows = [line.split()[:5] for line in owner("get", "-o", "wide").stdout.splitlines()]
    assert rows[2] == ["two", "Failed", "0/1", "1", "1"]
    owner.apply(scale_request("late", "one", replicas=1))
    owner.request_reaches("Failed", "late", reason="JobEnded")

    mark = owner.call("list", namespace=None, since=[])["mark"]
    news = owner.call("list", namespace=None, since=mark)
    assert (news["items"], news["uids"]) == ([], None)
    owner.apply(short("one", policy={"ttlSecondsAfterFinished": 10**6}))
    owner("delete", "two")
    news = owner.call("list", namespace=None, since=mark)
    assert news["items"] == [owner.job("one")] != before[:1]
    assert news["uids"] == [before[n]["metadata"]["uid"] for n in (0, 2)]


def test_a_time_to_live_that_ran_out_with_no_controller_is_over_at_its_start(owner):
    run_in_turn(owner, short("job", policy={"ttlSecondsAfterFinished": 10**6}))
    folder = Home(str(owner.home)).job_folder(owner.job()["metadata"]["uid"])
    stop_controller(owner.home)
    with closing(sqlite3.connect(Home(str(owner.home)).database)) as database, database:
        database.execute("UPDATE archive SET expires = expires - 1000000")
    assert owner.names() == []
    assert not os.path.exists(folder)


def test_only_the_latest_finished_jobs_and_their_logs_are_kept(owner):
    assert "--keep-logs" in owner("controller", "start", "--keep-logs", "lots", code=2).stderr
    owner("controller", "start", "--keep-jobs", "3", "--keep-logs", "25k")
    stop_controller(owner.home)  # the limits are remembered
    run_in_turn(owner, *(short(name, "printf '%10000s\\n' end") for name in "abcd"))
    owner.apply(short("resting", policy={"suspend": True}))
    until(lambda: owner.names() == ["b", "c", "d", "resting"])
    until(lambda: "its output is gone" in owner("logs", "b").stdout)
    assert owner("logs", "c").stdout.endswith(" end\n")
    home = Home(str(owner.home))
    folders = os.listdir(os.path.dirname(home.job_folder("any")))
    assert sorted(folders) == sorted(job["metadata"]["uid"] for job in owner.jobs())
    assert "/a: deleted: only the latest 3" in Path(home.controller_log).read_text()


def test_ended_scale_requests_and_the_controllers_log_have_a_limit(owner):
    requests = [scale_request(f"r{n}", "none", replicas=1) for n in range(FINISHED_KEPT + 3)]
    owner.call("apply_scale_requests", id="many", requests=requests[:-1])
    owner.call("apply_scale_requests", id="one more", requests=requests[-1:])
    kept = owner.call("list_scale_requests", namespace=None, name=None)["items"]
    assert [each["metadata"]["name"] for each in kept] == [
        each["metadata"]["name"] for each in requests[2:]
    ]
    log = Path(Home(str(owner.home)).controller_log)
    with log.open("ab") as file:
        file.write(b"x" * MAX_LOG_BYTES)
    until(lambda: log.stat().st_size < MAX_LOG_BYTES)
    assert "serving as process" in log.with_name("controller.log.1").read_text()
