"""Finished work is on disk, and nothing takes the place of a checkpoint that the user needs."""

import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from forked_ranks import results, run
from small_training import Training, one_pod, pod, resume, saved
from torch import distributed, nn

from paceline import train
from paceline.train import supervisor_client
from paceline.train.storage.write_out import write_out_all

pytestmark = pytest.mark.usefixtures("folder")


def biases(folder="saved"):
    loaded = [torch.load(path) for path in sorted(Path(folder).glob("step-*[0-9]/state.pt"))]
    return {each["step"]: each["model"]["bias"].item() for each in loaded}


def counting(**options):
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    return model, train.State("saved", model=model, **options)


def count(model, state, last):
    while state.step < last:
        model.bias.data += 1
        state.commit()


def test_break_saves_at_once_and_an_exception_does_not():
    def rank(_):
        sampler = train.Sampler(4, 2)
        model, state = counting(sampler=sampler)
        with pytest.raises(KeyError):
            for _ in sampler.epochs(9):
                count(model, state, 1)
                raise KeyError
        assert not saved()
        for _ in sampler.epochs(9):
            count(model, state, 3)
            break
        distributed.barrier()
        return biases()

    assert results(rank, 2) == [{3: 3}] * 2


def test_a_step_that_was_not_committed_is_not_saved():
    def rank(_):
        model, state = counting()
        count(model, state, 2)
        state.save()
        count(model, state, 3)
        model.bias.data += 1

    assert "step 3 is not saved" in run(rank)[0].said
    assert biases() == {2: 2}


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_save_after_their_process_group_has_ended(calm, sharded):
    def rank(number):
        Training(sharded=sharded).to(4)
        distributed.destroy_process_group()
        while number == 0 and not list(Path("saved").glob("*.exit/rank-1.*.sum")):
            time.sleep(0.01)  # rank 1 does not wait for long
        Training.made.clear()

    results(rank, 2)
    assert resume(3, sharded=sharded)[:3] == (4, "disk", calm)


def test_a_rank_that_leaves_alone_neither_hangs_nor_publishes():
    def rank(number):
        Training().to(2, saving=[2]).to(3 + number)
        Training.made.clear()

    run(rank, 2)
    assert [name for name in saved() if "." not in name] == ["step-00000002-round-1"]


def test_the_end_of_a_script_saves_or_else_fails():
    script = """if True:
        import os, resource, sys, torch
        from paceline import train
        model = torch.nn.Linear(1, 1)
        state = train.State("saved", model=model)
        model.bias.data.fill_(7)
        state.commit()
        if not os.fork():
            state = train.State("full", model=model)
            state.commit()
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        else:
            print(os.waitstatus_to_exitcode(os.wait()[1]))
            sys.exit(0)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, biases(), biases("full")) == (0, "1\n", {1: 7}, {})
    assert "ended at step 1, but that step could not be saved" in ended.stderr


def test_a_last_checkpoint_that_cannot_be_written_fails_and_keeps_the_snapshot(calm):
    def rank(_):
        training = Training(total=9).to(8, saving=[2, 3])
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        training.to(9)

    for each in run(rank, 2, one_pod):
        assert each.code == 1 and "ended at step 9, but that step could not be saved" in each.said
    assert resume(1, one_pod, total=9)[:3] == (9, "memory", calm)
    assert saved()[-1] == "step-00000009-round-2"


@pytest.mark.parametrize("sharded", [False, True])
def test_each_pod_writes_its_part_of_the_last_snapshot_out(calm, sharded):
    def rank(_):
        training = Training(sharded=sharded).to(4)
        training.state._snapshot(to_disk=False, writing=False)

    results(rank, 2, pod)
    for name in ("memory-0", "memory-1"):
        assert write_out_all(Path(name))[1]
    assert saved() == ["step-00000004-round-1"]
    assert torch.load(Path("saved", saved()[0], "state.pt"), weights_only=True)["step"] == 4
    assert resume(3, sharded=sharded)[:3] == (4, "disk", calm)
    shutil.rmtree("saved")
    results(
        lambda _: Training().start, 1, lambda _: {"PACELINE_ROUND": "1", "TORCHELASTIC_RUN_ID": "b"}
    )
    assert write_out_all(Path("memory-0")) == ([], True) and not saved()


def test_what_the_script_saved_is_never_pruned_nor_replaced():
    def rank(_):
        model, state = counting(keep=1, total=6)
        for step in range(1, 6):
            count(model, state, step)
            state.save(keep=step in (1, 3))
        count(model, state, 6)

    results(rank)
    assert biases() == {1: 1, 3: 3, 6: 6}
    # A release that did not note who had asked for a checkpoint.
    manifest = Path("saved", saved()[-1], "checkpoint.json")
    known = "version", "round", "step", "ranks", "layout", "files"
    manifest.write_text(json.dumps({k: json.loads(manifest.read_text())[k] for k in known}))
    results(lambda _: count(*counting(keep=1, total=7), 7))
    assert biases() == {1: 1, 3: 3, 6: 6, 7: 7}


@pytest.mark.parametrize(("bad", "steps"), [("nan", [2]), ("inf", [2, 6])])
def test_weights_that_are_not_finite_never_replace_the_last_finite_checkpoint(bad, steps):
    def rank(number):
        told = []
        supervisor_client.tell = lambda _, **body: told.extend(
            [body["not_finite"]] if "not_finite" in body else []
        )
        model, state = counting(keep=1, total=6)
        for step in range(1, 6):
            if step == 3 and number == 1:
                model.weight.data.fill_(float(bad))
            count(model, state, step)
            state.save(keep=False)
        count(model, state, 6)
        return told

    assert results(rank, 2, one_pod) == [[{"step": 3, "what": "model.weight"}]] * 2
    assert list(biases()) == steps
    assert results(lambda _: counting()[1].step, 2, one_pod) == [steps[-1]] * 2


def test_the_last_finite_snapshot_is_written_when_nan_appears():
    def rank(_):
        model, state = counting()
        count(model, state, 4)
        state._snapshot(to_disk=False, writing=False)
        model.weight.data.fill_(float("nan"))
        count(model, state, 5)
        state._snapshot(to_disk=False, writing=False)
        state.save()

    results(rank, 1, one_pod)
    assert biases() == {4: 4, 5: 5}
    (ended,) = run(lambda _: counting()[1].step, 1, one_pod)
    assert ended.result == 4 and "is skipped, because its weights have NaN" in ended.said


def test_an_optimizer_that_is_not_finite_spares_the_checkpoint_before():
    def rank(_):
        training = Training(keep=1).to(2, saving=[1, 2])
        next(iter(training.optimizer.state.values()))["exp_avg_sq"].fill_(float("inf"))
        training.to(4, saving=[3, 4])

    results(rank)
    assert saved() == ["step-00000002-round-1", "step-00000004-round-1"]


def test_infinities_that_belong_to_the_model_are_healthy():
    def rank(_):
        model = nn.Linear(1, 1)
        model.register_buffer("mask", torch.full([2], float("-inf")))
        model.forbidden = nn.Parameter(torch.tensor([0, float("-inf")]))
        model.large = nn.Parameter(torch.full([9], 6e4, dtype=torch.half))
        notes = {"best": float("inf"), "last": torch.tensor(float("nan"))}
        state = train.State("saved", keep=1, model=model, notes=notes)
        for step in (1, 2, 3):
            model.bias.grad = torch.tensor([float("inf")])  # a scaler skips such a step
            count(model, state, step)
            state.save(keep=False)

    (ended,) = run(rank)
    assert list(biases()) == [3] and "finite" not in ended.said
