"""What `State` saves, when it does, and from where it restores it."""

import collections
import multiprocessing
import os
import pydoc
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
from forked_ranks import results, run
from small_training import Training, one_pod, pod, resume, saved
from torch import nn
from torch.utils.data import DataLoader

from paceline import train
from paceline.train import peers
from paceline.train.saving import schedule
from paceline.train.storage import packing

pytestmark = pytest.mark.usefixtures("folder")


def test_memory_comes_first_then_a_peer_then_the_disk(calm):
    def first(rank):
        training = Training().to(3, saving=[2])
        training.state._snapshot(to_disk=False, writing=False)

    results(first, 2, pod)
    for name in ("saved", "memory-0", "memory-1"):
        shutil.copytree(name, f"before/{name}", symlinks=True)
    for pods, expected, words in [
        ((0, 1), (3, "memory"), "step 3 from memory"),
        ((7, 1, 8), (3, "peer"), "step 3 from the memory of a peer"),
        ((5, 6), (2, "disk"), "saved/step-00000002-round-1"),
    ]:
        *found, weights, said = resume(len(pods), lambda rank, pods=pods: pod(pods[rank]))
        assert (tuple(found), weights) == (expected, calm)
        assert words in said
        for name in ("saved", "memory-0", "memory-1"):
            shutil.rmtree(name)
            shutil.copytree(f"before/{name}", name, symlinks=True)


def apart(work):
    def rank(number):
        os.makedirs(f"disk-{number}", exist_ok=True)
        os.chdir(f"disk-{number}")
        return work().outcome()

    return rank


def test_what_cannot_be_saved_as_the_script_expects_is_said():
    ended = run(apart(lambda: Training(sharded=True).to(1, saving=[1])), 2)
    assert "step 1 is incomplete" in ended[0].said and "all ranks must share" in ended[0].said


def test_a_checkpoint_on_one_pods_own_disk_reaches_the_others(calm):
    results(apart(lambda: Training().to(2, saving=[2])), 2)
    assert results(apart(lambda: Training().to(9)), 2) == [(2, "disk", calm)] * 2


def test_sharded_state_resumes_at_other_sizes_and_without_sharding(calm):
    def to(step, sharded=True):
        return lambda _: Training(sharded=sharded).to(step, saving=[step]).outcome()

    results(to(2, sharded=False), 1)
    # The last layer has two rows, so one of three ranks has an empty shard.
    assert results(to(3), 3, pod)[0][:2] == (2, "disk")
    assert results(to(4), 3, lambda rank: pod(2 - rank))[0][:2] == (3, "peer")
    assert results(to(5), 2, pod)[0][:2] == (4, "disk")
    assert results(to(6), 2, pod)[0][:2] == (5, "memory")
    assert results(to(7), 3, pod)[0][:2] == (6, "peer")
    assert resume(1)[:3] == (7, "disk", calm)


def test_a_signal_at_one_rank_stops_all_at_one_step_and_only_then(calm):
    def rank(number):
        training = Training().to(5)
        if number == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        try:
            training.to(10**6)
        finally:
            print("ended at", training.state.step, file=sys.stderr)

    ended = run(rank, 3)
    (step,) = {int(each.said.split()[-1]) for each in ended}
    assert [each.code for each in ended] == [143] * 3
    assert saved() == [f"step-{step:08}-round-1"] and step > 5


def test_sigterm_still_ends_children_and_a_script_that_has_finished():
    def rank(_):
        training = Training(total=2)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(signal.getsignal, [signal.SIGTERM]) == signal.SIG_DFL
        training.to(2)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    assert run(rank, 1, one_pod)[0].code == -signal.SIGTERM
    assert saved() == ["step-00000002-round-1"]
    assert not list(Path().glob("memory-0/*/*.[01]"))


def test_checkpoints_come_by_themselves_and_open_without_paceline(folder):
    def rank(_):
        training = Training(every=0, keep=3)
        while not (os.path.exists("saved") and len(list(folder.glob("step-*1"))) == 3):
            training.to(training.state.step + 1)
        training.state.save(keep=False)
        return training.state.step, training.model[0].weight.tolist()

    ((step, weight),) = results(rank)
    assert len(saved()) == 3
    loaded = torch.load(folder / saved()[-1] / "state.pt", weights_only=True)
    assert (loaded["step"], loaded["model"]["0.weight"].tolist()) == (step, weight)


def test_each_rank_gets_back_its_own_generators_and_small_states():
    def until_step(last, name):
        def rank(number):
            for seed in (random.seed, numpy.random.seed, torch.manual_seed):
                seed(number)
            sampler, own = train.Sampler(11, 2), {"drawn": []}
            state = train.State(name, sampler=sampler, own=own)
            for _ in sampler.epochs(2):
                for batch in DataLoader(range(11), batch_sampler=sampler):
                    numbers = random.random(), numpy.random.rand(), torch.rand(1).item()
                    own["drawn"].append((*batch.tolist(), *numbers))
                    state.commit()
                    if state.step == last:
                        return state.save()
                own["drawn"].append("end of an epoch")
            return own["drawn"]

        return rank

    for step in (2, 6, 7):
        results(until_step(step, "saved"), 2)
    broken, unbroken = (results(until_step(None, name), 2) for name in ("saved", "unbroken"))
    assert broken == unbroken and broken[0] != broken[1] and len(broken[0]) == 14


def test_a_large_state_is_copied_on_the_waiting_ranks_cores_too():
    def rank(number):
        torch.manual_seed(0)
        model, copiers, plain = (
            nn.ParameterList(torch.rand(1 << 18) for _ in range(24)),
            [],
            packing._copy,
        )
        packing._copy = lambda *given: (copiers.append(threading.get_ident()), plain(*given))
        train.State("saved", model=model).save()
        assert len(set(copiers)) == (2 if number == 0 else 1)
        assert not [each for each in threading.enumerate() if "Executor" in each.name]
        blank = nn.ParameterList(torch.zeros(1 << 18) for _ in range(24))
        assert train.State("saved", model=blank).source == "memory"
        assert all(map(torch.equal, blank, model))

    results(rank, 2, one_pod)


def test_every_kind_of_value_comes_back_as_a_copy():
    def rank(_):
        tied = torch.randn(3, 4)
        image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        values = [tied, tied.t(), tied[:, 1], image, torch.ones(1).expand(3), torch.empty(0, 2)]
        values += [torch.tensor(True), tied.bfloat16(), tied.to_sparse(), nn.Parameter(tied)]
        values += [torch.randn(2, dtype=torch.cfloat).conj(), numpy.arange(3), "text"]
        extra = {}
        state = train.State("saved", extra=extra)
        extra.update(values=values, recent=collections.deque([tied]))
        state.save()
        for source in ("memory", "disk"):
            state = train.State("saved", extra=(extra := {}))
            for path in Path().glob("memory-0/*/state.*"):
                path.write_bytes(bytes(path.stat().st_size))
            assert (state.source, extra["values"].pop()) == (source, "text")
            torch.testing.assert_close(extra["values"], values[:-1])
            assert torch.equal(extra["recent"][0], tied)
            assert extra["values"][3].stride() == image.stride()

    results(rank, 1, one_pod)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: train.State("saved", best=0.5), "best is a float, which has no state_dict"),
        (lambda: train.State("saved", step={}), "the name step is taken"),
        (lambda: train.State("saved", nets={"a": [nn.Tanh()]}), "nets holds a Tanh, which cannot"),
        (lambda: train.State("saved", scale=nn.Parameter()), "use nn.ParameterList"),
        (lambda: train.State("saved", total="9"), "total must be a whole number"),
        (lambda: train.State("saved", keep=0), "keep must be at least 1"),
        (lambda: train.State("saved", every=-1), "every is a number of seconds"),
        (lambda: train.State("s3://bucket/run"), "is not a directory"),
        (lambda: train.Sampler(5, 0), "batch_size must be at least 1"),
        (lambda: train.Sampler([], 4), "0 samples are too few for a batch of 4"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_help_works_without_the_frameworks_of_the_callbacks():
    assert "class Sampler" in pydoc.render_doc(train, renderer=pydoc.plaintext)


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "HOROVOD_SIZE"])
def test_a_state_made_before_the_process_group_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(RuntimeError, match="init_process_group first"):
        train.State("saved")


@pytest.mark.parametrize(
    ("snapshots", "stall", "age", "is_due"),
    [
        (True, 0.01, 6, False),
        (True, 0.01, 31, True),
        (False, 0.01, 6, True),
        (False, 10, 400, False),
    ],
)
def test_checkpoints_come_sooner_without_snapshots_if_they_are_cheap(snapshots, stall, age, is_due):
    pace = schedule.SaveSchedule(peers.Peers(), None, snapshots=snapshots)
    pace.saved(stall, to_disk=True)
    pace.count_from(age)
    assert pace.sync().checkpoint == is_due


def test_snapshots_follow_their_cost_and_thin_out_while_nothing_crashes():
    interval = schedule.snapshot_interval
    assert interval(0.001, 0) < interval(0.01, 0) < 1 < interval(0.01, 3600) < 10
    assert interval(0.01, 3600) == interval(0.01, 10**6)
    assert all(stall / interval(stall, 0) <= 0.02 for stall in (0.001, 0.1, 10))


def test_a_script_may_end_its_process_group_straight_after_its_last_commit():
    def script(folder):
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        train.State(folder, total=1, model=model).commit()
        torch.distributed.destroy_process_group()

    def ends(folder):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # no handler could get the GIL
        signal.alarm(60)
        # On one core, gloo's thread is the most likely to be behind as the group is freed.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        script(folder)

    for attempt in range(5):
        results(lambda rank, folder=f"saved-{attempt}": ends(folder), 3)
