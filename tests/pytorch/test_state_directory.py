"""A directory belongs to one live run, and to one experiment."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from forked_ranks import results, run
from small_training import Training, pod, resume, saved
from torch import distributed, nn
from torch.utils.data import Subset, TensorDataset

from paceline import train
from paceline.train.storage import ownership

pytestmark = pytest.mark.usefixtures("folder")


def job(name, round_=1):
    return {"PACELINE_ROUND": str(round_), "TORCHELASTIC_RUN_ID": name}


def test_a_live_run_keeps_its_directory_from_all_but_its_own_next_round(calm):
    def rank(_):
        distributed.destroy_process_group()  # the other runs are forks of this one
        training = Training(total=9).to(2, saving=[2])
        for env in ({}, job("other", 5), job("own")):
            for each in run(lambda _: Training(), 2, lambda _, env=env: env):
                assert f"still live: process {os.getpid()} on " in each.said
        return training.to(9).outcome()[2]

    assert results(rank, 1, lambda _: job("own")) == [calm]
    assert saved()[-1] == "step-00000009-round-1"


def test_the_snapshot_of_a_job_between_two_rounds_is_not_lost_to_a_second_state(calm):
    def rank(_):
        Training().to(4, saving=[2]).state._snapshot(to_disk=False, writing=False)

    results(rank, 1, lambda _: job("own") | pod(0))
    assert results(lambda _: Training().start) == [(4, "disk")]
    assert resume(1, lambda _: job("own", 2) | pod(0))[::2] == (4, calm)


def test_an_owner_on_another_machine_is_live_while_it_touches_its_file(folder):
    folder.mkdir()
    file, done = folder / "owner.json", threading.Event()

    def owned_by(**changes):
        file.write_text(json.dumps(ownership._identity(0) | {"boot": "another"} | changes))

    def touch():
        while not done.wait(0.02):
            file.touch()

    owned_by(host="elsewhere")
    (toucher := threading.Thread(target=touch)).start()
    try:
        with pytest.raises(RuntimeError, match=r"still live: process .* on elsewhere"):
            ownership.DirectoryLock(folder)
        owned_by()  # this machine, before a power-off
        ownership.DirectoryLock(folder).release()
    finally:
        done.set()
        toucher.join()
    owned_by(host="elsewhere")
    os.utime(file, (time.time() - 11,) * 2)
    ownership.DirectoryLock(folder).release()
    assert json.loads(file.read_text())["pid"] == os.getpid()


def test_a_script_may_read_its_own_directory_with_a_second_state(calm):
    def rank(_):
        training = Training(total=9).to(3)
        assert Training().start == (3, "disk")
        weights = training.to(9).outcome()[2]
        Training().to(10)
        with pytest.raises(RuntimeError, match="a later State of this script has trained"):
            training.to(10)
        return weights

    assert results(rank, 2) == [calm] * 2
    assert resume()[0] == 9


def trial(
    epochs=1, lr=0.1, dropout=0.1, batch=4, fold=0, flags=(), hidden=False, seed=0, **options
):
    sys.argv = ["train.py", *flags]
    torch.manual_seed(seed)
    data = Subset(TensorDataset(torch.randn(16, 2)), range(8 * fold, 8 * fold + 8))
    model = nn.Sequential(nn.Linear(2, 1), nn.Dropout(dropout))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    sampler = train.Sampler(len(data) if hidden else data, batch)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler}
    state, rates = train.State("saved", **objects, **options), []
    for _ in sampler.epochs(epochs):
        for _ in sampler:
            optimizer.step()
            rates.append(optimizer.param_groups[0]["lr"])
            state.commit()
        schedule.step()
    return rates


def test_another_experiment_is_refused_and_a_longer_or_larger_run_is_not():
    given = {
        "flags": ["--label-smoothing", "0.1", "--epochs", "1"],
        "experiment": {"loss": "l1", "optimizer": "sgd"},
    }
    assert results(lambda _: trial(**given)) == [[0.1, 0.1]]
    before = saved(), Path("saved/rounds.json").read_text()
    for change, words in [
        ({"lr": 0.2}, "optimizer.lr was 0.1 and is now 0.2"),
        ({"dropout": 0.3}, "model.1 was 'Dropout(p=0.1, inplace=False)'"),
        ({"batch": 2}, "sampler.batch_size was 4 and is now 2"),
        ({"seed": 1}, "the seed was 0 and is now 1"),
        ({"fold": 1}, "sampler.content was"),
        ({"flags": ["--label-smoothing=0.2"]}, "--label-smoothing was 0.1 and is now 0.2"),
        ({"experiment": {"loss": "l2"}}, "loss was 'l1' and is now 'l2'"),
    ]:
        (ended,) = run(lambda _, change=change: trial(2, **given | change))
        assert words in ended.said and "set PACELINE_ACCEPT_CHANGES=1" in ended.said
    assert (saved(), Path("saved/rounds.json").read_text()) == before
    assert results(lambda _: trial(**given)) == [[]]
    assert results(lambda _: trial(2, flags=["--epochs", "2"])) == [[0.05] * 2]
    assert results(lambda _: trial(3, lr=0.2), 2) == [[0.025] * 2] * 2
    accepting = {"PACELINE_ACCEPT_CHANGES": "1"}
    assert results(lambda _: trial(4, lr=0.8), 1, lambda _: accepting) == [[0.1] * 2]
    assert results(lambda _: trial(5, lr=0.8)) == [[0.05] * 2]


def test_a_flag_of_any_name_tells_two_trials_apart():
    def flags(noise=0.1, depth=2, first=7, config="a", workers=0, pause=0.5, rest="--loss l1"):
        named = f"--noise {noise} -d {depth} --config={config}.yaml --num-workers {workers}"
        return f"{first} {named} --pause {pause} {rest}".split()

    results(lambda _: trial(flags=flags()))
    for epochs, change, words in [
        (2, {"noise": 0.3}, "--noise was 0.1 and is now 0.3"),
        (1, {"depth": 3}, "-d was 2 and is now 3"),
        (2, {"depth": 3}, "-d was 2 and is now 3"),
        (1, {"first": 8}, "argument 1 was 7 and is now 8"),
        (2, {"config": "b"}, "--config was 'a.yaml' and is now 'b.yaml'"),
        (2, {"rest": "--loss l2"}, "--loss was 'l1' and is now 'l2'"),
        (1, {"rest": "--loss l1 --mixup"}, "--mixup was None and is now True"),
    ]:
        (ended,) = run(lambda _, epochs=epochs, change=change: trial(epochs, flags=flags(**change)))
        assert words in ended.said and saved() == ["step-00000002-round-1"]
    evaluating = flags(workers=4, pause=0.1, rest="--loss l1 --evaluate --init resume")
    assert results(lambda _: trial(flags=evaluating)) == [[]]
    longer = flags(rest="--loss l1 --jitter 0.1")
    assert results(lambda _: trial(2, flags=longer)) == [[0.05] * 2]


def test_a_whole_number_tells_unfinished_trials_apart_unless_it_is_a_length_or_follows_the_size():
    def flags(**changes):
        usual = {"depth": 2, "warmup-steps": 5, "n": 1, "num-updates": 9, "j": 2, "tp": 1}
        return [f"{'-' * min(len(k), 2)}{k}={v}" for k, v in (usual | changes).items()]

    def script(epochs, **changes):
        sys.modules["__main__"].__file__ = "train.py"
        return trial(epochs, flags=flags(**changes))

    Path("train.py").write_text("parser.add_argument('-n', '--epochs', type=int)")
    results(lambda _: script(1))
    for size, change in [(1, {"warmup-steps": 6}), (1, {"tp": 2}), (2, {"depth": 3})]:
        ended = run(lambda _, change=change: script(2, **change), size)[0]
        assert f"--{min(change)} was" in ended.said and saved() == ["step-00000002-round-1"]
    assert results(lambda _: script(2, n=2, j=8, **{"num-updates": 99})) == [[0.05] * 2]
    assert results(lambda _: script(3, tp=2), 2) == [[0.025] * 2] * 2
    assert results(lambda _: script(4)) == [[0.0125] * 2]


def test_the_next_seed_of_a_shell_loop_is_refused_and_the_next_round_is_not():
    results(lambda _: trial(seed=1), 1, lambda _: job("own"))
    (ended,) = run(lambda _: trial(seed=2), 1, lambda _: job("own"))
    assert "the seed was 1 and is now 2" in ended.said
    assert results(lambda _: trial(2, seed=2), 1, lambda _: job("own", 2)) == [[0.05] * 2]


@pytest.mark.parametrize(("hidden", "words"), [(False, "sampler.content"), (True, "next fold")])
def test_the_next_fold_in_one_process_is_refused(hidden, words):
    def folds(_):
        return [trial(fold=fold, hidden=hidden) for fold in (0, 1)]

    for round_ in (1, 2):
        (ended,) = run(folds, 1, lambda _, round_=round_: job("own", round_))
        assert ended.code == 1 and words in ended.said
        assert saved() == ["step-00000002-round-1"]
