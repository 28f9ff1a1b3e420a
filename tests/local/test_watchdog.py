"""The supervisor's look at real processes: their stacks, their stillness and their last words."""

import asyncio
import contextlib
import subprocess
import sys
import time
from types import SimpleNamespace

import interpreters
import pytest

from harness import until
from paceline.supervisor.hangs import cpython, stacks, watchdog
from paceline.supervisor.output.error_tail import error_at_exit, error_tail, unhandled_error_time

PROGRAM = """import threading, time
def 待つ():
    pair = [1,
            2]
    print(flush=True)
    time.sleep(600)
def batches():
    for _ in range(2):
        pass

    yield 待つ()
threading.Thread(target=threading.Event().wait, daemon=True).start()
list(map(lambda each: next(each), [batches()]))
"""


@contextlib.contextmanager
def started(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def stack_of(process):
    return stacks.take([stacks.Process(0, process.pid)])[0]


@pytest.mark.parametrize("version", [*interpreters.VERSIONS, "Debian's"])
def test_a_stack_is_read_to_the_line(version, tmp_path):
    """Each version lays its frames out in its own way, and Debian links Python statically."""
    python = "/usr/bin/python3" if version == "Debian's" else interpreters.python(version)
    (path := tmp_path / "é.py").write_text(PROGRAM)
    expected = [(13, "<module>"), (13, "<lambda>"), (11, "batches"), (6, "待つ")]
    with started(python, path) as process:
        until(
            lambda: [(f.line, f.function) for f in stack_of(process).frames] == expected,
            lambda: stack_of(process),
            30,
        )
        stack = stack_of(process)
    assert (stack.frames[-1].file, stack.frames[-1].code) == (str(path), "time.sleep(600)")
    assert [thread[0].function for thread in stack.threads] == ["_bootstrap"]


def test_a_process_whose_stack_keeps_changing_notices_nothing():
    program = (
        "def down(n): return n and down(n - 1) + len([n for _ in range(3)])\n"
        "print(flush=True)\nwhile down(30) == 90: pass"
    )
    with started(sys.executable, "-c", program) as process:
        depths = {len(stack_of(process).frames) for _ in range(100)}
        assert process.poll() is None
    assert len(depths) > 1


def watched(monkeypatch, program, idle, same_place):
    times = {"SAMPLE_SECONDS": 0.1, "_STACKS_SECONDS": 0, "IDLE_SECONDS": idle}
    for name, seconds in (times | {"SAME_LINE_SECONDS": same_place}).items():
        monkeypatch.setattr(watchdog, name, seconds)
    motions, notes, began = [], set(), time.monotonic()

    async def watch(pid):
        context = SimpleNamespace(
            order=lambda: {"hang_timeout": None, "wiring": {}},
            output=SimpleNamespace(
                quiet_seconds=lambda: time.monotonic() - began, note_once=notes.add
            ),
            children=SimpleNamespace(ranks={pid: 0}),
            report=lambda motion=None, **_: motion and motions.append(motion),
        )
        watchdog.Watchdog(context, lambda: False).start()
        while len(motions) < 8:
            await asyncio.sleep(0.05)

    with started(sys.executable, "-c", f"import time\nprint(flush=True)\n{program}") as process:
        asyncio.run(watch(process.pid))
    return motions, notes


@pytest.mark.parametrize(
    ("program", "idle", "same_place", "motion"),
    [
        ("time.sleep(600)", 0.2, 600, "still"),
        ("while True: time.sleep(0.001)", 0.2, 600, "moving"),
        ("while True: time.sleep(0.01)", 600, 0.2, "still"),
        ("for n in range(9999): exec('\\n' * n + 'time.sleep(0.01)')", 600, 0.2, "moving"),
    ],
)
def test_silent_ranks_are_still_only_if_they_do_nothing_or_stay_on_a_line(
    monkeypatch, program, idle, same_place, motion
):
    motions, notes = watched(monkeypatch, program, idle, same_place)
    assert motion in motions[4:]
    assert not notes


def test_a_python_whose_stacks_cannot_be_read_draws_a_warning(monkeypatch):
    for table in ("_LAYOUTS", "_PUBLISHED"):  # as for a version that is newer than Paceline
        monkeypatch.setattr(cpython, table, {})
    motions, (note,) = watched(monkeypatch, "while True: time.sleep(0.01)", 600, 0.2)
    assert set(motions) == {"moving"}
    assert f"cannot read Python 3.{sys.version_info.minor}" in note
    assert "set hangTimeoutSeconds" in note


def capture(text="", output_at=100.0, error_at=0.0):
    return SimpleNamespace(tail=text.encode(), output_at=output_at, error_at=error_at)


def test_an_error_is_not_lost_among_what_follows_it():
    error = 'Traceback (most recent call last):\n  File "t.py", line 1, in f\nKeyError: 7\n'
    frames = "".join(f"frame #{n}: c10::Error + 0x{n} (in libc10.so)\n" for n in range(200))
    for aftermath in (frames, "wandb: syncing a file\n" * 900, "\r45% done" * 2000):
        words = error_tail([capture(), capture(error + aftermath, error_at=99.5)])
        assert error in words
        assert len(words) < 4096


def test_a_deep_traceback_keeps_the_users_frames():
    inner = '[rank1]:   File "/env/site-packages/torch/a.py", line 1, in f\n[rank1]:     g()\n' * 99
    own = '[rank1]: Traceback (most recent call last):\n[rank1]:   File "t.py", line 1, in f\n'
    words = error_tail([capture(), capture(f"{own}{inner}[rank1]: KeyError: 7\n", error_at=99.5)])
    assert words.startswith(own) and words.endswith("g()\n[rank1]: KeyError: 7\n")


def test_what_was_said_long_before_an_exit_does_not_explain_it():
    now = time.time()
    handled = capture("Traceback (most recent call last):\nBrokenPipeError\n", now - 30, now - 30)
    assert error_at_exit([capture("step 9\n", now), handled], 3) == ""
    assert "BrokenPipeError" in error_at_exit([capture("", 0), handled], 3)
    assert "BrokenPipeError" in error_at_exit([capture("uploading\n", now), handled], 1)


def test_a_traceback_that_was_followed_by_more_work_had_been_handled():
    assert unhandled_error_time([capture(output_at=50), capture(output_at=92, error_at=90)]) == 90
    assert not unhandled_error_time([capture(output_at=95), capture(output_at=90, error_at=90)])
    assert not unhandled_error_time([capture(output_at=50), capture(output_at=200, error_at=90)])
