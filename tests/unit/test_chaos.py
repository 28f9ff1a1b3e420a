"""Each check of a chaos run passes on sound evidence, and fails on evidence of its bug."""

import os
import subprocess
import sys
import textwrap
import threading
from itertools import islice
from random import Random

import pytest

from chaos import invariants, waiting
from chaos.disk import DiskFiller
from chaos.in_place import checks
from chaos.in_place.plan import plan
from chaos.invariants import Cost
from chaos.run import shuffled_cycle
from chaos.waiting import Stuck, find_leaks, until
from harness import ROOT


def status(phase="Running", round=1, failures=0, disruptions=0, resizes=0, **more):
    counts = {"failures": failures, "disruptions": disruptions, "resizes": resizes}
    return {"phase": phase, "round": round, "counts": counts, "message": "", **more}


def start(round, index=0, time=0, **more):
    return {"kind": "start", "round": round, "index": index, "time": time, **more}


def violated(violations):
    return {violation.invariant for violation in violations}


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (status(round=2, failures=1), set()),
        (status(round=3, failures=1, resizes=1), set()),
        (status("Failed", round=1, failures=1), set()),
        (status(round=3, failures=2), {"counts"}),
        (status(round=2, disruptions=1), {"counts"}),
        (status(round=3, failures=1), {"counts"}),
    ],
)
def test_counts_must_match_the_faults_and_the_rounds(after, expected):
    cost = Cost(failures=(1, 1)) + Cost(resizes=(0, 1))
    assert violated(invariants.of_counts(status(), after, cost)) == expected


@pytest.mark.parametrize(
    ("now", "told", "expected"),
    [
        (status(failures=2), False, set()),
        (status("Failed", failures=3), False, set()),
        (status("Succeeded"), True, set()),
        (status("Failed", failures=2), False, {"lost"}),
        (status("Succeeded"), False, {"lost"}),
        (status(failures=3), False, {"run again"}),
    ],
)
def test_a_job_ends_only_when_and_as_it_should(now, told, expected):
    assert violated(invariants.of_outcome(now, 2, told_to_finish=told)) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (status(), status("Succeeded", round=2, failures=1), set()),
        (status("Succeeded"), status(), {"run again"}),
        (status(round=2), status(), {"superseded"}),
        (status(failures=1), status(), {"counts"}),
        (status(progress={"round": 2}), status(progress={"round": 1}), {"superseded"}),
    ],
)
def test_a_status_never_goes_back(before, after, expected):
    assert violated(invariants.of_change(before, after)) == expected


def test_a_step_must_be_of_the_round_that_it_counts_for():
    own, stale = (status(progress={"round": 2, "step": step}) for step in (2_000_007, 1_000_007))
    assert [violated(invariants.of_counting(each)) for each in (own, stale)] == [
        set(),
        {"superseded"},
    ]


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        (start(3, resumed=40, author=1), set()),
        (start(3, resumed=90, author=2), set()),
        (start(3, resumed=41, author=1), {"superseded"}),
        (start(2), {"run again"}),
        (start(4), {"run again"}),
        (start(3, time=11), {"run again"}),
        ({"kind": "conflict", "round": 2, "device": "0"}, {"leak"}),
    ],
)
def test_what_the_ranks_have_noted(note, expected):
    notes = [start(1, resumed=0, author=0), start(2, resumed=40, author=1), note]
    assert violated(invariants.of_notes(notes, last_round=3, ended=10)) == expected


def test_success_needs_every_rank():
    assert [violated(invariants.of_success([{}], size)) for size in (1, 2)] == [set(), {"lost"}]


@pytest.mark.parametrize(("error", "expected"), [(1e-13, 0), (1e-8, 1), (float("nan"), 1)])
def test_weights_may_differ_only_by_rounding(error, expected):
    note = {"epochs": 3, "index": 0, "weights": [1.0, 2.0 + error]}
    assert len(list(invariants.of_weights(note, {3: [1.0, 2.0]}))) == expected


def test_a_wait_ends_and_tells_what_has_stayed():
    with pytest.raises(Stuck, match="for the job"):
        until(lambda: False, "the job", seconds=0)
    assert find_leaks(lambda: ["pod"], seconds=0) == ["pod"]
    assert find_leaks(iter([["pod"], []]).__next__) == []


def test_a_call_that_never_returns_is_abandoned(monkeypatch):
    assert waiting.call_with_timeout(lambda: 7, "a number") == 7
    monkeypatch.setattr(waiting, "TIMEOUT_SECONDS", 0)
    with pytest.raises(Stuck, match="for a deletion"):
        waiting.call_with_timeout((release := threading.Event()).wait, "a deletion")
    release.set()


def test_a_seed_gives_the_same_order_and_each_item_before_any_repeats():
    first, again, other = (list(islice(shuffled_cycle(range(9), Random(s)), 18)) for s in (1, 1, 2))
    assert first == again != other
    assert sorted(first[:9]) == sorted(first[9:]) == list(range(9))


def test_no_disk_but_the_runs_own_is_filled(tmp_path):
    with pytest.raises(RuntimeError, match="not the run's own disk"):
        DiskFiller(tmp_path)


def test_real_leaks_on_this_machine_are_found(tmp_path):
    unshare = ["unshare", "--mount", "--net", *["--map-root-user"] * bool(os.geteuid())]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs root or user namespaces")
    script = """
        import pathlib, socket, subprocess, sys
        from chaos.local import LocalBackend

        backend = LocalBackend(pathlib.Path(sys.argv[1]))
        with backend.set_up(1):
            before = set(backend.leftovers())
            port = socket.create_server(("127.0.0.1", 4321))
            subprocess.Popen(["sleep", "600"], env={}, start_new_session=True)
            pathlib.Path("/dev/shm/paceline-0-uid").mkdir()
            leaked = sorted(set(backend.leftovers()) - before)
            print(*leaked, *backend.held_by("uid"), sep="\\n")
    """
    command = [*unshare, sys.executable, "-c", textwrap.dedent(script), tmp_path]
    port, process, *memory = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert (port, memory) == ("port 4321", ["shared memory /dev/shm/paceline-0-uid"] * 2)
    assert process.endswith("(sleep 600)")


def test_the_checks_of_recovery_in_place_find_each_kind_of_damage():
    def files(weight, *names):
        return {name: {"weight": [weight]} for name in names}

    def of_files(found, *, is_exact=False):
        return violated(checks.of_files(found, files(1.0, "a", "b"), is_exact=is_exact))

    assert of_files(files(1 + 1e-12, "a", "b")) == set()
    assert of_files(files(1 + 1e-12, "a", "b"), is_exact=True) == {"weights"}
    assert of_files(files(float("nan"), "a", "b")) == {"weights"}
    assert of_files(files(1.0, "a")) == {"lost"}
    assert violated(checks.of_samples([3, 3.0000000001], 3)) == set()
    assert violated(checks.of_samples([3, 4], 3)) == {"samples"}
    before, after = ({0: {"pid": 1, "pids": ""}, 1: {"pid": n, "pids": ""}} for n in (2, 3))
    assert violated(checks.of_survivors(before, after, {1})) == set()
    assert violated(checks.of_survivors(before, after, {0})) == {"in place"}
    assert violated(checks.of_kept_work([{"updates": 9}], [{"updates": 9}])) == set()
    assert violated(checks.of_kept_work([{"updates": 9}], [{"updates": 8}])) == {"lost"}
    evaluation = "a rank was lost before it had finished its own work"
    assert violated(checks.of_fallback(evaluation, ["evaluates"], 1)) == set()
    assert violated(checks.of_fallback(evaluation, [], 1)) == {"in place"}
    assert violated(checks.of_fallback("", [], 2)) == {"in place"}


def test_the_seed_determines_a_job_that_recovers_in_place():
    first, again, other = (plan(seed, 1, quick=False, on_cluster=True) for seed in (1, 1, 2))
    assert first == again != other
    assert "power off a node" in [fault.kind for fault in first.faults]
