"""The webhook's retries, against a real receiver, and the wording of metrics and logs."""

import asyncio
import contextlib
import logging
import socket
import time
from dataclasses import replace

import pytest
from receiver import SECRET, parse, receiving

from harness import manifest
from paceline.api.manifest import Job
from paceline.api.status import Group, Incident, Phase, Status
from paceline.api.submission import Requests
from paceline.controller.observability import logs, notices
from paceline.controller.observability.metrics import Histogram, family
from paceline.controller.observability.observer import Observer
from paceline.controller.recorders.base import StatusChange
from paceline.frameworks import plan_of

JOB = Job.model_validate(manifest())
RUNNING = Status(Phase.RUNNING, round=1, group=Group({"worker": "0"}, 1, 1, 0))
FAILED = Status(Phase.FAILED, "BackoffLimitExceeded", "<!channel>", round=1, exit_code=3)
TRIES = len(notices.PAUSES) + 1


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setattr(notices, "PAUSES", [0] * (TRIES - 1))
    with receiving() as receiver:
        yield receiver


class Loop:
    """A controller's loop around the one recorder. Only `status` outlives it."""

    def __init__(self, url, status=RUNNING):
        self.status, self.observer = status, Observer(url)
        soon = asyncio.get_running_loop().call_soon
        parts = self.observer.webhook, self.observer.metrics
        self.recorder = notices.Notices(lambda: soon(self.decide), "uid", *parts)

    def decide(self, new=None, requests=None, *, crash=False):
        new = replace(new or self.status, internal=self.status.internal)
        plan = plan_of(JOB, requests or Requests())
        decided = StatusChange(JOB, plan, self.status, new, [], time.time())
        self.status = Status.load(self.recorder.before_store(decided).dump())
        if not crash:
            self.recorder.after_store(replace(decided, status=self.status))

    async def rest(self):
        await asyncio.gather(*self.observer.webhook.deliveries)
        await asyncio.sleep(0)
        assert self.status.internal.notices is None
        return self.observer.metrics.deliveries


def play(url, *statuses, requests=None):
    async def run():
        loop = Loop(url)
        for status in statuses:
            loop.decide(status, requests)
        return await loop.rest()

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("answers", "result"),
    [
        ([503, 429, 204], "delivered"),
        ([500] * TRIES, "dropped"),
        ([404], "dropped"),
        ([307], "dropped"),
    ],
)
def test_only_what_may_pass_is_tried_again_and_not_for_ever(hook, answers, result):
    hook.answer = lambda _: answers[len(hook.bodies)]
    counted = play(hook.url, FAILED, FAILED)
    assert (counted[result], counted["retried"]) == (1, len(answers) - 1)
    assert hook.paths == [f"/{SECRET}"] * len(answers)
    [body] = {each["id"]: each for each in hook.bodies}.values()
    assert (body["event"], body["exitCode"], body["message"]) == ("Failed", 3, "<!channel>")
    assert body["text"] == "Paceline job default/job: Failed"


def test_a_refused_connection_is_logged_without_the_url(hook, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert play(f"http://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}", FAILED)["dropped"] == 1
    assert "dropped: Connection refused" in caplog.text
    assert SECRET not in caplog.text and "127.0.0.1" not in caplog.text


@pytest.mark.parametrize(("crashes", "sent"), [(1, 1), (TRIES - 1, 1), (TRIES, 0), (2 * TRIES, 0)])
def test_crashes_between_storing_and_sending_spend_the_tries(hook, crashes, sent):
    async def run():
        status = RUNNING
        for _ in range(crashes):
            (loop := Loop(hook.url, status)).decide(FAILED, crash=True)
            status = loop.status
        for _ in range(2):
            (loop := Loop(hook.url, status)).decide()
            await loop.rest()
            status = loop.status

    asyncio.run(run())
    assert len(hook.bodies) == sent


def test_a_suspicion_that_comes_and_goes_is_told_once(hook):
    suspicion = Incident("failure", "SuspectedHang", "the job seems to hang", 1)
    suspected = replace(RUNNING, group=replace(RUNNING.group, suspected_hang=suspicion))
    play(hook.url, suspected, suspected, RUNNING, suspected)
    assert hook.events("job") == ["SuspectedHang"]


def test_nothing_is_told_of_a_deleted_job_or_of_one_that_ended_before_the_webhook_was_set(hook):
    async def run():
        (loop := Loop("")).decide(FAILED)
        loop.observer.webhook.url = hook.url
        loop.decide()
        await loop.rest()

    asyncio.run(run())
    play(hook.url, FAILED, requests=Requests(delete=True))
    assert hook.bodies == []


def test_prometheus_reads_back_odd_labels_and_a_histogram():
    odd, histogram = 'a"\\n\n}é', Histogram([1, 2])
    for value in (1, 1.5, 9):
        histogram.observe(value)
    text = family("g", "gauge", "G.", [({"queue": odd}, 1e21)])
    assert parse(text + family("h", "histogram", "H.", [({}, histogram)])) == {
        ("g", odd): 1e21,
        ("h_bucket", "1.0"): 1,
        ("h_bucket", "2.0"): 2,
        ("h_bucket", "+Inf"): 3,
        ("h_sum",): 11.5,
        ("h_count",): 3,
    }


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_jobs_words_stay_on_one_line_of_the_log(form, capsys, monkeypatch):
    monkeypatch.setattr(logging, "root", root := logging.RootLogger(logging.INFO))
    with contextlib.ExitStack() as stack:
        stack.callback(logging.captureWarnings, False)
        logs.use_format(form)
        root.warning("job: %s", "one\nINFO two\x1b[2J")
    [line] = capsys.readouterr().err.splitlines()
    assert "INFO two" in line and "\x1b" not in line
