"""From a process's last words to a cause, and from stacks to the odd one out."""

import time

import pytest

from paceline.api.model import load
from paceline.api.monitor import Monitor, Rule
from paceline.diagnosis import causes
from paceline.diagnosis.excerpts import shorten_trace
from paceline.diagnosis.exits import Blame, diagnose
from paceline.diagnosis.stacks import RankStack, find_outlier
from paceline.errors import FieldError
from paceline.protocol.messages import Exit, Frame, Stack


def raised(error, function="step", prefix=""):
    lines = ["Traceback (most recent call last):", f'  File "/a/train.py", line 9, in {function}']
    return Exit(0, 1, 0, tail="".join(f"{prefix}{line}\n" for line in [*lines, "    f()", error]))


def raised_from(first, second):
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    return Exit(0, 1, 0, tail=raised(first).tail + link + raised(second).tail)


def aborted(what):
    said = f"terminate called after throwing an instance of 'c10::Error'\n  what():  {what}\n"
    return Exit(0, 134, 0, "SIGABRT", tail=said + "Fatal Python error: Aborted\n\n")


@pytest.mark.parametrize(
    ("exit_", "cause"),
    [
        (raised("pkg.BadBatch", prefix="[rank3]: "), "Exception"),
        (raised("RuntimeError: CUDA error: device-side assert triggered"), "Exception"),
        (raised("KeyError: 'image: not found' in the index"), "Exception"),
        (Exit(0, 2, 0, tail="usage: train.py [-h]\n"), "Exit"),
        (Exit(0, 137, 0, "SIGKILL", tail=raised("MemoryError").tail), "Signal"),
        (Exit(0, 139, 0, tail="Segmentation fault (core dumped)\n"), "Signal"),
        (Exit(0, 137, 0, "SIGKILL", out_of_memory=True), "OutOfMemory"),
        (aborted("std::bad_alloc"), "OutOfMemory"),
        (aborted("[enforce fail] op.preamble.length <= op.nbytes. 20 vs 4"), "CollectiveMismatch"),
        (
            raised("KeyError: 1\n[rank0]:[W1225 TCPStore.cpp:125] Failed to recv, got 0 bytes"),
            "Exception",
        ),
        (
            raised_from(
                "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.",
                "RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly",
            ),
            "OutOfMemory",
        ),
        (raised_from("RuntimeError: Connection reset by peer", "pkg.StepFailed"), "PeerLost"),
        (
            raised("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."),
            "OutOfMemory",
        ),
        (
            raised("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying"),
            "GpuOutOfMemory",
        ),
        (raised("DistBackendError: NCCL error\nCuda failure 2 'out of memory'"), "GpuOutOfMemory"),
        (raised("DistBackendError: NCCL error\nncclInvalidUsage: Duplicate GPU"), "Nccl"),
        (aborted("NCCL error: remote process exited\nncclRemoteError: A call failed"), "PeerLost"),
        (aborted("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL"), "Hang"),
        (aborted("CUDA error: uncorrectable NVLink error detected"), "Hardware"),
        (raised("OSError: [Errno 122] Disk quota exceeded"), "DiskFull"),
        (raised("OSError: [Errno 28] No space left on device"), "DiskFull"),
        (raised("RuntimeError: CUDA error: uncorrectable ECC error encountered"), "Hardware"),
        (raised("DistBackendError: NCCL error\nncclSystemError: System call failed"), "Nccl"),
        (raised("RuntimeError: workers are out of shared memory"), "DiskFull"),
        (raised("ImportError: libcudnn.so.9: cannot open shared object file"), "MissingModule"),
        (Exit(0, 127, 0, tail="sh: 1: pyhton: not found\n"), "MissingCommand"),
        (Exit(0, 2, 0, tail="python: can't open file 'x.py': [Errno 2] No"), "MissingCommand"),
    ],
)
def test_each_cause_is_told_apart_and_has_advice(exit_, cause):
    found = diagnose(exit_)
    assert (found.cause, found.blame is Blame.SECONDARY) == (cause, cause in ("PeerLost", "Hang"))
    assert found.advice


def test_a_warning_or_a_bar_is_not_why_a_rank_exited_but_its_output_may_be():
    tail = (
        '/a/t.py:2: UserWarning: old\n  warnings.warn("old")\n 40%|##  | 4/10 [00:01<00:02, 3it/s]'
    )
    exit_ = Exit(0, 3, 0, tail=tail, printed="Broken pipe; no lr")
    found = diagnose(exit_)
    assert (found.cause, found.detail, found.trace) == ("Exit", "", "Broken pipe; no lr")
    assert diagnose(exit_, [Rule(pattern="no lr", kind="Config")]).cause == "Config"
    assert diagnose(Exit(0, 1, 0, tail=tail + "diverged\n")).detail == "diverged"


def test_an_excerpt_keeps_the_users_frames_however_deep_the_library_goes():
    def frames(*files):
        return [line for f in files for line in (f'  File "{f}", line 1, in f', "    g()")]

    deep = ["/env/site-packages/torch/module.py"] * 9
    head, error = "Traceback (most recent call last):", "TypeError: no"
    trace = "\n".join([head, *frames("/a/train.py", *deep, "/a/net.py", *deep), error])
    assert shorten_trace(trace) == [
        head,
        *frames("/a/train.py"),
        "  ...",
        *frames("/a/net.py"),
        "  ...",
        *frames("torch/module.py"),
        error,
    ]
    head = "Current thread 0x1 (most recent call first):"
    crash = "\n".join([head, *frames(*deep, "/a/net.py")[::2]])
    assert shorten_trace(crash) == [
        head,
        frames("torch/module.py")[0],
        "  ...",
        frames("/a/net.py")[0],
    ]


def test_every_sign_leads_to_advice():
    assert all(
        s.advice or causes.ADVICE[s.kind] for s in (*causes.ERROR_PATTERNS, *causes.START_PATTERNS)
    )


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("<Batch at 0x7f3a9c> has 12 rows", "<Batch at 0x55e0ff1> has 3071 rows", True),
        ("loss 1.5e-3 on Mon Dec 21 10:02:11", "loss -7 on Fri Jan 1 09:00:00", True),
        (
            "run 3f2b8c1e-aa01-4c2d-9e1f-0123456789ab",
            "run ffffffff-abcd-dcba-aaaa-bbbbbbbbbbbb",
            True,
        ),
        ("in /tmp/tmpab_x9kq2/a from 10.0.3.7:2041", "in /tmp/tmpzzqqwwee/a from 10.1.1.1:9", True),
        ("request 9f8e7d6c5b needs 512.00 MiB", "request deadbeefaa needs 2.50 GiB", True),
        ("shapes [32, 10] and [10]", "shapes [8, 3, 7] and [1]", True),
        ("no column 'label'", "no column 'image'", False),
        ("layer conv1 is empty", "layer fc1 is empty", False),
    ],
)
def test_errors_are_the_same_if_they_differ_only_in_what_changes(one, other, same):
    first, second = (diagnose(raised(f"ValueError: {text}")).signature for text in (one, other))
    assert (first == second) is same


def test_the_same_words_from_another_place_are_another_error():
    places = [raised("AssertionError", name) for name in ("load", "save")]
    assert len({diagnose(each).signature for each in places}) == 2


def test_a_users_rule_comes_first_and_may_also_name_a_victim():
    rules = [
        Rule(pattern=r"(?i)s3.*reset", kind="Storage", advice="Ask the bucket.", retry=True),
        Rule(pattern=r"^RingError", kind="PeerLost"),
        Rule(pattern="No space", retry=False),
    ]
    own = diagnose(raised("OSError: S3: Connection reset by peer"), rules)
    assert (own.cause, own.blame, own.retry) == ("Storage", Blame.OWN_ERROR, True)
    assert own.advice == "Ask the bucket."
    assert diagnose(raised("RingError: 3 has gone"), rules).blame is Blame.SECONDARY
    full = diagnose(raised("OSError: No space left on device"), rules)
    assert (full.cause, full.retry, full.advice) == ("DiskFull", False, causes.ADVICE["DiskFull"])


def test_no_pattern_can_stall_the_controller():
    """Python's own engine would not finish these in a lifetime."""
    rules = load(Monitor, {"rules": [{"pattern": "(a+)+b"}, {"pattern": r"(\w|\w\w)*!"}]}).rules
    began = time.process_time()
    assert diagnose(Exit(0, 1, 0, tail="a" * 4_000_000), rules).cause == "Exit"
    assert time.process_time() - began < 30


@pytest.mark.parametrize(
    ("patterns", "words"),
    [
        (["((a?){100}){100}b"], "repeats too much"),
        ([r"\w{100}"] * 6, "too large together"),
        (["(?<!x)y"], "look-around"),
        ([r"(a)\1"], "backreferences"),
    ],
)
def test_a_pattern_that_would_be_slow_is_refused(patterns, words):
    with pytest.raises(FieldError, match=words):
        load(Monitor, {"rules": [{"pattern": pattern} for pattern in patterns]})


C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
PLACES = {
    "r": (Frame("t.py", 5, "step"), Frame(C10D, 1, "all_reduce", "work.wait()")),
    "b": (Frame("t.py", 6, "save"), Frame(C10D, 2, "barrier", "work.wait()")),
    "s": (Frame("t.py", 7, "load", "time.sleep(9)"),),
    "i": (Frame("t.py", 8, "step", "loss.item()"),),
    "q": (Frame("t.py", 9, "load", "queue.get()"),),
    "-": (),
}


@pytest.mark.parametrize(
    ("ranks", "odd", "words"),
    [
        ("rrsr", 2, "sleeps at t.py:7 in load, while each of 3 other ranks waits in all_reduce"),
        ("qr", 0, "waits at t.py:9 in load, while rank 1 waits in all_reduce"),
        ("rRrr", 1, "is stopped"),
        ("rrbr", 2, "waits in barrier"),
        ("iiiq", 3, "waits at t.py:9"),  # under NCCL, ranks wait where they next need a result
        ("riiq", None, "3 different places"),
        ("rqqrrr", 1, "also different: rank 2"),
        ("is", 1, "sleeps"),
        ("rrrr", None, "no clear culprit: each rank waits in all_reduce"),
        ("ss", None, "no clear culprit: each rank sleeps"),
        ("rb", None, "no clear culprit"),
        ("rr-r", None, "no clear culprit"),  # nothing is known of it, which is no evidence
        ("--", None, "no clear culprit"),
        ("", None, "no stacks"),
    ],
)
def test_a_rank_is_named_only_if_it_stands_out(ranks, odd, words):
    """A capital is a rank that is stopped."""
    stacks = [
        Stack(rank, 1, "stopped" if at.isupper() else "waiting", PLACES[at.lower()])
        for rank, at in enumerate(ranks)
    ]
    finding = find_outlier([RankStack(("worker", stack.rank), stack) for stack in stacks])
    assert (finding.outlier and finding.outlier.stack.rank) == odd
    assert words in finding.text
