"""A run that is stopped anywhere, in any way, ends as an undisturbed run does."""

import contextlib
import os
import random
import signal

import numpy
import pytest
import torch
from forked_ranks import results
from small_training import restart
from torch import nn
from torch.utils.data import DataLoader

from paceline import train

pytestmark = pytest.mark.usefixtures("folder")
BATCHES = 7


class Augmented:
    def __len__(self):
        return 4 * BATCHES - 1

    def __getitem__(self, at):
        return at, torch.rand(3, dtype=torch.float64) + random.random() + numpy.random.rand()


class Prefetching:
    """It is one batch ahead, as the loader of Accelerate is."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = []
        for batch in self.loader:
            yield from held
            held = [batch]
        yield from held


def script(folder, way, stop, at, log, **loading):
    """`way` is how it accumulates and commits. It stops at the batch numbered `at`, by `stop`."""
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    sampler, notes = train.Sampler(Augmented(), 4), {"batches": 0, "sum": 0.0}
    loader = DataLoader(Augmented(), batch_sampler=sampler, **loading)
    loader = Prefetching(loader) if way == "prefetching" else loader
    average = torch.optim.swa_utils.AveragedModel(model)
    objects = {"optimizer": optimizer, "schedule": schedule, "sampler": sampler, "notes": notes}
    state = train.State(folder, model=model, average=average, **objects)
    for epoch in sampler.epochs(2):
        notes["sum"] = 0.0
        if way == "plain":
            with torch.no_grad():
                model[0].weight.mul_(0.9)
        for i, (ids, inputs) in enumerate(loader):
            loss = (model(inputs) - 1).square().mean()
            (loss * sampler.weight).backward()
            notes["batches"] += 1
            notes["sum"] += loss.item()
            is_update = way == "plain" or (i + 1) % 3 == 0 or i + 1 == len(loader)
            is_update = (state.step + 1) % 3 == 0 if way == "by step" else is_update
            if stop == "return before the step" and notes["batches"] == at:
                return None
            if way == "by step":
                optimizer.param_groups[0]["lr"] = 0.1 - 0.01 * state.step / len(loader)
            if is_update:
                optimizer.step()
                optimizer.zero_grad()
            if way == "each":
                average.update_parameters(model)
            log["samples"].add((epoch, *ids.tolist()))
            if stop == "signal" and notes["batches"] == at:
                os.kill(os.getpid(), signal.SIGTERM)
            if is_update or way in ("each", "by step"):
                state.commit(loss=loss)
                if stop in ("return", "save") and notes["batches"] >= at:
                    return stop == "save" and state.save()
        schedule.step()
        log["epochs"][epoch] = loss.item(), notes["sum"]
        if stop == "save at the end" and notes["batches"] >= at:
            return state.save()
        if stop == "break" and notes["batches"] >= at:
            break
    return [each.tolist() for each in (*model.state_dict().values(), *average.parameters())], notes


def differences(way, stops, places=(2, 3, 7, 8, 14), **loading):
    def whole(folder, stop, at):
        log = {"samples": set(), "epochs": {}}
        with contextlib.suppress(SystemExit):
            script(folder, way, stop, at, log, **loading)
        restart()
        return script(folder, way, None, None, log, **loading), log

    calm = whole("calm", None, None)
    assert len(calm[1]["samples"]) == 2 * BATCHES
    return [(stop, at) for stop in stops for at in places if whole(f"{stop}{at}", stop, at) != calm]


EVERY_STOP = ["signal", "save", "return", "return before the step", "break", "save at the end"]


@pytest.mark.parametrize(
    ("way", "stops"),
    [
        ("plain", EVERY_STOP),
        ("per update", EVERY_STOP),
        ("by step", ["signal", "save", "return", "break"]),
        ("each", ["signal", "save", "return"]),
    ],
)
def test_a_stop_in_or_between_epochs_changes_nothing(way, stops):
    assert results(lambda _: differences(way, stops)) == [[]]


@pytest.mark.parametrize(
    ("way", "loading"),
    [
        ("per update", {"num_workers": 2}),
        ("plain", {"num_workers": 1, "persistent_workers": True}),
        ("prefetching", {"num_workers": 1}),
    ],
)
def test_batches_that_are_fetched_ahead_keep_their_place_and_their_augmentation(way, loading):
    assert results(lambda _: differences(way, ["signal"], [2, 5, 7], **loading)) == [[]]


@pytest.mark.parametrize(("together", "ahead", "workers"), [(2, 0, 0), (1, 1, 0), (3, 1, 1)])
def test_an_endless_loop_over_the_loader_takes_each_sample_once_per_epoch(together, ahead, workers):
    def rank(first, last):
        model, sampler, seen = nn.Linear(1, 1), train.Sampler(13, 2), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = train.State(f"from-{first}", model=model, optimizer=optimizer, sampler=sampler)
        loader = DataLoader(torch.arange(13.0), batch_sampler=sampler, num_workers=workers)
        batches = (batch for _ in range(9) for batch in loader)
        held = [next(batches) for _ in range(ahead)]
        while state.step < last:
            for _ in range(together):
                held = held or [next(batches)]
                seen += held[0].tolist()
                model(held.pop()[:, None]).sum().backward()
                held = [next(batches) for _ in range(ahead)]
            optimizer.step()
            optimizer.zero_grad()
            state.commit()
        return seen

    def runs(_):
        return [rank(at, at) + rank(at, 21 // together + 1) for at in (0, 2, 3, 7)]

    ((calm, *others),) = results(runs)
    assert sorted(calm[:39]) == sorted([*range(13)] * 3) and others == [calm] * 3


def test_gradients_that_ranks_have_summed_alone_survive_a_resize():
    def rank(last, folder):
        torch.manual_seed(0)
        inputs, layer = torch.randn(24, 3).double(), nn.Linear(3, 1).double()
        model = nn.parallel.DistributedDataParallel(layer)
        optimizer, sampler = torch.optim.SGD(model.parameters(), lr=0.1), train.Sampler(24, 6)
        state = train.State(folder, model=model, optimizer=optimizer, sampler=sampler)
        for batch in sampler:
            with contextlib.nullcontext() if state.step == 3 else model.no_sync():
                (model(inputs[batch]).square().mean() * sampler.weight).backward()
            if state.step == 3:
                optimizer.step()
            state.commit()
            if state.step == last:
                state.save()
                return layer.weight.flatten().tolist()
        return None

    (calm,) = results(lambda _: rank(4, "calm"))
    results(lambda _: rank(2, "saved"), 2)
    assert results(lambda _: rank(4, "saved"), 3) == [pytest.approx(calm, abs=1e-12)] * 3


def test_each_accumulated_batch_has_its_own_weight():
    def rank(_):
        model, sampler, weights = nn.LazyLinear(1), train.Sampler(7, 2), []
        state = train.State("saved", model=model, sampler=sampler)
        for i, inputs in enumerate(DataLoader(torch.ones(7, 1), batch_sampler=sampler)):
            weights.append(sampler.weight)
            model(inputs).sum().backward()
            if i % 2:
                state.commit()
        return weights, sampler.state_dict()["done"]

    assert results(rank, 2) == [([1, 1, 1, 2], 7), ([1, 1, 1, 0], 7)]


def test_a_scaler_and_a_compiled_model_resume_after_a_skipped_step():
    def rank(folder, last):
        torch.manual_seed(0)
        model = torch.compile(nn.Linear(2, 1), backend="eager")
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
        state = train.State(folder, model=model, optimizer=optimizer, scaler=scaler)
        while state.step < last:
            optimizer.zero_grad()
            loss = model(torch.randn(2)).sum() * (float("inf") if state.step == 2 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            state.commit()
        return state.source, model.weight.tolist(), scaler.get_scale()

    (found,) = results(lambda _: [rank("calm", 5), rank("saved", 3), rank("saved", 5)])
    assert found[2] == ("disk", *found[0][1:]) and found[0][2] == 2**15
