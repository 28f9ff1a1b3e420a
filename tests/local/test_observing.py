"""Metrics, the log and the webhook of a real controller, which is killed on the way."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from receiver import SECRET, receiving, scrape

from harness import ROOT, alive, manifest, until
from paceline.home import Home


def state(owner):
    return owner.call("status")


def test_a_jobs_life_is_counted_logged_and_told_across_a_crash(owner):
    with receiving() as hook:
        flags = ["--metrics", "0", "--log-format", "json", "--capacity", "cpu=2"]
        started = owner("controller", "start", *flags, "--webhook-file", "-", input=hook.url + "\n")
        metrics = state(owner)["metrics"]
        url, token = metrics["url"], Path(metrics["tokenFile"]).read_text()
        assert url.startswith("http://127.0.0.1:") and url in started.stdout
        assert os.stat(metrics["tokenFile"]).st_mode & 0o077 == 0
        assert [scrape(url, wrong) for wrong in ("", token[:-1], "é")] == [401] * 3

        big = {"resources": {"cpu": 2}}
        owner.apply(manifest(**big), manifest("next", command=["true"], framework="generic", **big))
        owner.tell(owner.ranks(1, 1)[0], "raise ValueError('\\x1b[2J')")
        owner.reaches("Running", round=2)
        seen = scrape(url, token)
        assert [seen["jobs", phase] for phase in ("Running", "Queued", "Failed")] == [1, 1, 0]
        assert [seen["incidents_total", kind] for kind in ("failure", "resize")] == [1, 0]
        assert seen["recovery_seconds_count", "failure"] == 1
        assert seen["recovery_seconds_sum", "failure"] > 0
        assert seen["queue_jobs", "", "waiting"] == seen["queue_jobs", "", "admitted"] == 1
        assert seen["queue_used", "", "", "cpu"] == seen["queue_quota", "", "", "cpu"] == 2
        assert seen["unfinished_job_seconds", "queueing"] > 0 < seen[("goodput_ratio",)] < 1
        assert seen["reconcile_seconds_bucket", "+Inf"] == seen[("reconcile_seconds_count",)] > 0
        page = (ROOT / "docs/guides/observability.md").read_text()
        names = {re.sub("_(bucket|sum|count)$", "", key[0]) for key in seen}
        assert names == set(re.findall(r"`paceline_(\w+)`", page))

        # The receiver never answers about the first job, and the second runs all the same.
        hook.answer = lambda body: None if body["job"]["name"] == "job" else 200
        owner.finish()
        owner.reaches("Succeeded", "next")
        until(lambda: scrape(url, token)["webhook_attempts_total", "delivered"] == 1)
        seen = scrape(url, token)
        assert seen["jobs_ended_total", "Succeeded"] == 2
        assert seen["ended_job_seconds_total", "training"] > 0
        assert ("goodput_ratio",) not in seen
        until(lambda: hook.events("job"))
        told = len(hook.events("job"))
        os.kill(pid := owner.controller_pid(), signal.SIGKILL)
        until(lambda: not alive(pid))

        hook.answer = lambda body: 200
        url = until(lambda: state(owner)["metrics"])["url"]
        timed = {"framework": "generic", "spec": {"monitor": {"hangTimeoutSeconds": 1}}}
        policy = {"backoffLimit": 0, "ttlSecondsAfterFinished": 0}
        sleep = ["sh", "-c", "echo begun; exec sleep 600"]
        owner.apply(manifest("stuck", command=sleep, policy=policy, **timed))
        until(lambda: {"Hang", "Failed"} <= set(hook.events("stuck")), lambda: hook.bodies)
        assert hook.events("next") == ["Succeeded"]
        until(lambda: len(hook.events("job")) > told)
        first, *again = [body for body in hook.bodies if body["job"]["name"] == "job"]
        assert all(body == first for body in again)
        uid = owner.job()["metadata"]["uid"]
        assert first["job"] == {
            "namespace": owner.namespace,
            "name": "job",
            "uid": uid,
            "labels": {},
        }
        assert (first["version"], first["event"], first["round"]) == (1, "Succeeded", 2)
        assert first["counts"]["failures"] == 1
        assert all(f"`{key}`" in page for key in first)
        assert scrape(url, token)["jobs", "Succeeded"] == 2

    log = Path(Home(str(owner.home)).controller_log).read_text()
    lines = [line for line in map(json.loads, log.splitlines()[1:]) if line.get("uid") == uid]
    [incident] = [line for line in lines if line["event"] == "incident"]
    assert (incident["level"], incident["kind"], incident["rank"]) == ("warning", "failure", 0)
    assert [line["phase"] for line in lines if line["event"] == "phase"][-1] == "Succeeded"
    assert SECRET not in log + started.stdout + json.dumps([state(owner), owner.jobs()])


def test_a_retry_that_starts_over_is_told_while_the_job_runs(owner):
    owner.write("count.sh", "for step in $(seq $1); do echo step $step/100 loss 0.5; done")
    line = "[ $PACELINE_ROUND = 1 ] && { sh count.sh 40; exit 1; }; sh count.sh 3; exec sleep 600"
    with receiving() as hook:
        owner("controller", "start", "--webhook-file", "-", input=hook.url + "\n")
        owner.apply(manifest(command=["sh", "-c", line]))
        (body,) = until(lambda: hook.bodies, owner.status)
    assert (body["event"], body["round"], body["counts"]["failures"]) == ("StartedOver", 2, 1)
    assert "started over at step 1, although the job had reached step 40" in body["message"]
    assert owner.status()["phase"] == "Running"


def test_a_bad_setting_is_refused_and_changes_nothing(owner):
    def refusal(*flags, **options):
        said = owner("controller", "start", *flags, code=2, **options).stderr
        assert SECRET not in said
        return said

    assert "a file with the URL" in refusal("--webhook-file", f"http://127.0.0.1/{SECRET}")
    assert "write it like 9464" in refusal("--metrics", "70000")
    assert "one URL" in refusal("--webhook-file", "-", input=f"127.0.0.1/{SECRET}")
    owner.call("configure", capacity=None, observing={"metrics": ["127.0.0.1", 0]})
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("--metrics", taken.getsockname()[1], "--log-format", "json")
    left = state(owner)
    assert (left["logFormat"], left["webhook"]) == ("text", False)
    assert scrape(left["metrics"]["url"], "") == 401
    owner("controller", "start", "--metrics", "")
    assert state(owner)["metrics"] is None


def test_the_local_controller_starts_without_an_http_library():
    code = "import sys, paceline.backends.standalone.daemon; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "paceline.controller.observability.webhook" in loaded
    assert not {"aiohttp", "http.client", "http.server"} & set(loaded)
