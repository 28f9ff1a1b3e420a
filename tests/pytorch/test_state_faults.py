"""`State` under each fault of memory and disk."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from forked_ranks import results, run
from small_training import Training, one_pod, pod, resume, saved
from torch import distributed

from harness import until
from paceline.train.storage import checksums, packing, snapshots

pytestmark = pytest.mark.usefixtures("folder")


def test_a_kill_in_mid_snapshot_leaves_the_one_before(calm):
    def rank(_):
        training = Training().to(3, saving=[2, 3]).to(4)
        whole = packing.Packed.copy_into

        def torn(packed, buffer):
            if packed.tensor_bytes < 50_000:
                return whole(packed, buffer)
            buffer[:20_000] = bytes(20_000)
            return os.kill(os.getpid(), signal.SIGKILL)

        packing.Packed.copy_into = torn
        training.state.save()

    assert run(rank, 1, one_pod)[0].code == -signal.SIGKILL
    step, source, weights, _ = resume(1, one_pod)
    assert (step in (3, 4), source, weights) == (True, "memory", calm)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_kill_in_mid_save_falls_back_to_the_last_whole_checkpoint(calm, sharded):
    victim = int(sharded)

    def rank(number):
        training = Training(sharded=sharded, keep=1).to(4, saving=[2])
        if number == victim:  # the kernel kills it as its file reaches this size
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        training.state.save()

    ended = run(rank, 2)
    assert (ended[victim].code, ended[1 - victim].code) == (-signal.SIGXFSZ, 1)
    assert saved() == ["step-00000002-round-1", "step-00000004-round-1.partial"]
    assert resume(2, sharded=sharded, total=9, keep=1)[:3] == (2, "disk", calm)
    assert saved() == ["step-00000009-round-2"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("rank-1.pt", lambda path: os.truncate(path, 1000), "rank-1.pt has 1000 of its"),
        ("state.pt", flip_a_bit, "state.pt does not match its checksum"),
        ("state.pt", os.unlink, "state.pt is missing"),
        ("checkpoint.json", lambda path: os.truncate(path, 9), "checkpoint.json cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(folder, calm, name, spoil, words):
    options = {"sharded": name.startswith("rank")}
    results(lambda _: Training(**options).to(4, saving=[2, 4]).start, 2)
    spoil(folder / "step-00000004-round-1" / name)
    *found, said = resume(2, total=9, **options)
    assert found == [2, "disk", calm]
    assert "step-00000004-round-1 is damaged: " in said and words in said
    assert saved() == ["step-00000002-round-1", "step-00000009-round-2"]


def test_training_never_starts_afresh_over_checkpoints_that_it_cannot_use(folder):
    results(lambda _: Training().to(2, saving=[2]).start)
    os.truncate(folder / "step-00000002-round-1/state.pt", 5)
    assert "is intact; move them away" in run(lambda _: Training())[0].said
    manifest = folder / "step-00000002-round-1/checkpoint.json"
    manifest.write_text(json.dumps({"version": 2}))
    assert "written by a newer Paceline" in run(lambda _: Training())[0].said
    assert saved() == ["step-00000002-round-1"]


def test_a_full_disk_warns_and_costs_no_checkpoint(calm):
    def rank(_):
        training = Training(keep=1).to(4, saving=[2, 3])
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return training.state.save()

    (ended,) = run(rank, 1, one_pod)
    assert (ended.code, ended.result, saved()) == (0, None, ["step-00000003-round-1"])
    assert "File too large; earlier checkpoints are kept" in ended.said
    assert resume(1, one_pod)[:3] == (4, "memory", calm)


@pytest.mark.parametrize(
    ("answers", "source", "words"),
    [
        ([1e12, 0], "memory", "no shared memory for a second snapshot"),
        ([0, 0, 1e12], "disk", "a crash resumes from the disk"),
        ([0, 0, 0], "disk", "training will wait for each checkpoint"),
    ],
)
def test_too_little_memory_warns_and_falls_back(calm, answers, source, words):
    def rank(_):
        snapshots.available_memory = iter(answers).__next__
        Training().to(4, saving=[2, 3, 4])

    (ended,) = run(rank, 1, one_pod)
    assert (ended.code, ended.said.count(words)) == (0, 1), ended.said
    assert resume(1, one_pod)[:3] == (4, source, calm)


def test_snapshots_are_for_their_owner_alone():
    def as_another_user(_):
        other = os.geteuid() + 1
        os.geteuid = lambda: other  # only root could give the folder away
        return Training().start

    os.mkdir("memory-0", 0o755)
    results(lambda _: Training().to(2, saving=[2]).start, 1, one_pod)
    folders = [Path("memory-0"), *Path("memory-0").iterdir()]
    assert [each.stat().st_mode & 0o777 for each in folders] == [0o700] * 2
    (ended,) = run(as_another_user, 1, one_pod)
    assert ended.result == (2, "disk") and "it belongs to another user" in ended.said
    os.symlink("memory-0", "memory-1")
    _, source, _, said = resume(1, lambda _: pod(1))
    assert source == "disk" and "it is not a directory" in said


def test_rounds_that_are_shorter_than_the_interval_still_reach_the_disk():
    def short_round(_):
        training = Training(every=1000)
        training.to(training.state.step + 1).state._saver.await_checkpoint()

    for expected in ([], ["step-00000002-round-2"], ["step-00000002-round-2"]):
        results(short_round, 1, one_pod)
        assert saved() == expected
    os.utime("saved/step-00000002-round-2/checkpoint.json", (time.time() - 1001,) * 2)
    results(short_round, 1, one_pod)
    assert saved() == ["step-00000002-round-2", "step-00000004-round-4"]


def test_a_kill_while_a_step_is_saved_again_does_not_cost_its_checkpoint(calm):
    def rank(_):
        training, rename = Training(keep=1).to(2, saving=[2]), Path.rename

        def fatal(path, target):
            rename(path, target)
            if target.suffix == ".old":
                os.kill(os.getpid(), signal.SIGKILL)

        Path.rename = fatal
        training.state.save()

    assert run(rank)[0].code == -signal.SIGKILL
    assert resume()[:3] == (2, "disk", calm)


def test_one_ranks_full_disk_leaves_nothing_that_a_second_try_could_take_for_its_own(calm):
    def rank(number):
        training = Training(sharded=True, keep=1).to(3, saving=[2])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if number == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        failed = training.state.save()
        distributed.barrier()
        left = saved()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return failed, left, training.state.save().name

    assert results(rank, 2) == [(None, ["step-00000002-round-1"], "step-00000003-round-1")] * 2
    assert resume(1)[:3] == (3, "disk", calm)


def test_a_members_death_cancels_the_save_of_a_planned_stop(calm):
    def rank(number):
        training = Training(sharded=True).to(3, saving=[2])
        if number == 1:
            checksums.save = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        else:
            os.kill(os.getpid(), signal.SIGTERM)
        training.to(10**6)

    survivor, victim = run(rank, 2)
    assert (survivor.code, victim.code) == (1, -signal.SIGKILL)
    assert "stopping as asked" not in survivor.said
    assert resume(2, sharded=True)[:3] == (2, "disk", calm)


def test_a_superseded_round_neither_is_restored_nor_removes_anything(folder, calm):
    def job(round_):
        return {"PACELINE_ROUND": str(round_), "TORCHELASTIC_RUN_ID": "uid"}

    def cut_off(_):
        training = Training(keep=1).to(2, saving=[2])
        shutil.copytree("saved", "at-2")
        training.to(5, saving=[5])
        # As if that one had been published just after the next round had looked.
        os.rename("saved/step-00000005-round-1", "late")
        os.rename("at-2/step-00000002-round-1", "saved/step-00000002-round-1")
        (folder.parent / "waiting").touch()
        until((folder.parent / "superseded").exists)
        os.rename("late", "saved/step-00000005-round-1")
        return training.to(7).state.save()

    def successor():
        until((folder.parent / "waiting").exists)
        results(lambda _: Training().start, 1, lambda _: job(2))
        (folder.parent / "superseded").touch()

    (other := multiprocessing.get_context("fork").Process(target=successor)).start()
    (ended,) = run(cut_off, 1, lambda _: job(1) | pod(0))
    other.join()
    assert (ended.code, ended.result) == (0, None) and "another run has taken over" in ended.said
    assert saved() == ["step-00000002-round-1", "step-00000005-round-1"]
    *found, said = resume(1, lambda _: job(3) | pod(0))
    assert found == [2, "disk", calm] and "step-00000005-round-1 is skipped" in said
    shutil.rmtree("memory-0")
    os.rename("saved/step-00000002-round-1", "aside")
    assert "to start from step 0, move it away" in run(lambda _: Training())[0].said
    os.rename("aside", "saved/step-00000002-round-1")
    assert "round 3 has taken over" in run(lambda _: Training(), 1, lambda _: job(2))[0].said
    # Another job counts its rounds from 1 again.
    assert resume(1, lambda _: job(1) | {"TORCHELASTIC_RUN_ID": "new"}, total=9)[0] == 2
    assert saved() == ["step-00000002-round-1", "step-00000009-round-4"]
