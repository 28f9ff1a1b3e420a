"""The way of a step from a rank's output to the status, and of that output to `logFolder`."""

import asyncio
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from paceline.api.status import Status
from paceline.controller.recorders.base import Sender, StatusChange
from paceline.controller.recorders.progress import ProgressRecorder
from paceline.supervisor.output import mirror
from paceline.supervisor.progress.tracker import ProgressTracker


class Wire:
    """In place of the link."""

    is_congested = False

    def __init__(self):
        self.sent, self.warnings = [], []

    def publish(self, kind, state):
        self.sent.append(json.loads(json.dumps({kind: state}, allow_nan=False)))

    @property
    def count(self):
        return self.sent[-1]["progress"]["traces"][0]["count"]


def tracked(*chunks, told=(), round_=1, **order):
    async def play():
        tracker = ProgressTracker(wire, wire.warnings.append)
        tracker.on_order(order)
        tracker.begin(round_)
        for chunk in chunks:
            tracker.on_output("0", "out", chunk)
        for body in told:
            tracker.on_rank_progress(0, round_, body)
        tracker.end()

    wire = Wire()
    asyncio.run(play())
    return wire


async def comes(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_a_bar_counts_as_it_is_drawn_and_any_other_line_once_it_is_ended():
    assert tracked(b"\r 50%|#| 5/10 [00:01<00:01, 9.9it/s]").count["step"] == 5
    assert tracked(b"step 1\nstep 2", b"3").count["step"] == 1
    assert tracked(b"step 1\nstep 2", b"3\n").count["step"] == 23


def test_a_helper_has_no_steps():
    assert tracked(b"step 1\n", told=[{"step": 2}], helps=True).sent == []


def test_a_step_is_found_after_a_flood():
    assert tracked(*[b"\xff" * 65536] * 50, b"\nstep 4\n" + b"y\n" * 9000).count["step"] == 4


def test_a_ranks_own_word_comes_first_and_what_is_unfit_in_it_is_left_out():
    unfit = [7, {"step": "x"}, {"step": 10**30}, {"step": -1}, {"step": True}, {"step": [1]}]
    assert tracked(b"step 9\n", told=unfit).count["step"] == 9
    metrics = {"a": float("nan"), "b": "text", "c": 10**400, "loss": 1}
    body = {"step": 3, "total": "many", "metrics": metrics, "busy": "very"}
    count = tracked(b"step 9\n", told=[body]).count
    assert (count["step"], count["total"], count["metrics"]) == (3, None, {"loss": 1})


def test_a_pattern_that_backtracks_for_ever_is_dropped():
    wire = tracked(b"a" * 200 + b"!\n", progress_pattern=r"^(a+)+$")
    assert wire.sent == [] and "takes too long" in wire.warnings[0]


def test_many_steps_make_few_messages_and_none_while_the_controller_is_stalled():
    async def play():
        tracker = ProgressTracker(wire, print)
        tracker.begin(1)
        wire.is_congested = True
        for step in range(1, 200):
            tracker.on_rank_progress(0, 1, {"step": step})
            await asyncio.sleep(0.001)
        assert wire.sent == []
        wire.is_congested = False
        await comes(lambda: wire.sent)

    wire = Wire()
    asyncio.run(play())
    assert len(wire.sent) == 1 and wire.count["step"] == 199


def test_progress_alone_is_stored_at_a_rounds_first_step_and_then_only_when_due():
    first, later = tracked(b"step 1\n").sent[0], tracked(b"step 1\nstep 2\n").sent[0]
    next_round = tracked(b"step 3\n", round_=2).sent[0]

    async def play():
        touches = []
        recorder = ProgressRecorder(
            SimpleNamespace(seconds_between_writes=600), lambda: touches.append(1)
        )

        def decide(before, heard, **changes):
            recorder.on_message(Sender(("worker", 0), 1), heard)
            informed = replace(recorder.before_decision(before), **changes)
            decided = StatusChange(None, None, before, informed, [], 0)
            recorder.after_store(
                replace(decided, status=(status := recorder.before_store(decided)))
            )
            return status

        recorder.on_message(Sender(("worker", 0), 1), first)
        await comes(lambda: touches)
        status = decide(Status(round=1), {})
        assert status.progress.step == 1
        assert decide(status, later) is status
        status = decide(status, {}, message="the round ends", round=2)
        assert status.progress.step == 2
        assert decide(status, {"progress": {"round": 2, "traces": [{"count": "?"}]}}) == status
        assert decide(status, next_round).progress.step == 3
        assert touches == [1]

    asyncio.run(play())


@pytest.mark.parametrize("fault", ["No space left", "too slow"])
def test_a_log_folder_that_is_full_or_blocks_costs_a_warning(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_CLOSING_SECONDS", 0.01)
    path = tmp_path / "worker-0.rank-0.round-1.log"
    os.mkfifo(path) if fault == "too slow" else path.symlink_to("/dev/full")

    async def play():
        warnings = []
        copy = mirror.Mirror(str(tmp_path), warnings.append)
        copy.prefix = "worker-0"
        for _ in range(20 if fault == "too slow" else 1):
            copy.write(1, "0", b"x" * (1 << 20))
        await comes(lambda: warnings)
        await copy.close()
        return warnings[0]

    assert fault in asyncio.run(play())


def test_a_ranks_own_timings_count_even_if_they_arrive_together():
    wire = tracked(told=[{"step": step, "busy": 0.25} for step in range(1, 17)])
    assert wire.sent[-1]["progress"]["traces"][0]["busy"] == [0.25, 0.25]
