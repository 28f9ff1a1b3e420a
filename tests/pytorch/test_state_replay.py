"""A run that resumes where its loop ends, or inside an accumulation, equals an undisturbed one."""

import contextlib
import itertools
import os
import signal
import time
import weakref

import pytest
import torch
from forked_ranks import results
from replayed_training import ROWS, learn, parts
from small_training import restart
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from paceline import train

pytestmark = pytest.mark.usefixtures("folder")


def by_step(folder, last, stop_at=None):
    sampler = train.Sampler(ROWS, 4)
    model, optimizer, state = parts(folder, sampler=sampler)
    for _ in sampler.epochs(9):
        for rows in DataLoader(ROWS, batch_sampler=sampler):
            learn(model, optimizer, state, rows, stop_at)
            if state.step >= last:
                return state.step, model[0].weight.tolist()
    return None


def by_own_count(folder, last, stop_at=None):
    notes = {"step": 0}
    model, optimizer, state = parts(folder, notes=notes)
    for step in itertools.count(notes["step"] + 1):
        notes["step"] = step
        learn(model, optimizer, state, ROWS * step / 9, stop_at)
        if step == last:
            break
    state.save()
    return state.step, model[0].weight.tolist()


def by_patience(folder, last, stop_at=None):
    notes = {"bad": 0}
    model, optimizer, state = parts(folder, notes=notes)
    while True:
        learn(model, optimizer, state, ROWS, stop_at)
        notes["bad"] += int(torch.rand(1) < 2)
        if state.step == 4:
            state.save()
        if notes["bad"] >= last:
            return state.step, model[0].weight.tolist()


@pytest.mark.parametrize(("script", "size"), [(by_step, 1), (by_own_count, 2), (by_patience, 1)])
def test_a_loop_that_ends_after_its_commit_ends_there_again_unless_its_limit_is_higher(
    script, size
):
    def rank(_):
        longer = script("longer", 7)
        for last in (4, 5):
            calm = script(f"calm-{last}", last)
            for stop_at in (None, last - 1, last):
                folder = f"{last}-{stop_at}"
                with contextlib.suppress(SystemExit):
                    script(folder, last, stop_at)
                assert [script(folder, last), script(folder, last)] == [calm] * 2, folder
                assert script(folder, 7) == longer, folder

    results(rank, size)


def test_no_step_runs_again_where_the_loop_goes_on_or_the_process_is_the_same():
    def logging(folder):
        model, optimizer, state = parts(folder, notes=(notes := {"name": "run"}))
        while True:
            learn(model, optimizer, state, ROWS, 3)
            optimizer.zero_grad()
            log(notes["name"], state.step, optimizer.param_groups[0]["lr"], notes.get("other"))
            if state.step % 2 == 0:
                model(ROWS)

    def log(*values):
        print(time.monotonic(), *values)

    def rank(_):
        with contextlib.suppress(SystemExit):
            by_step("counted", 5, stop_at=3)
        with contextlib.suppress(SystemExit):
            logging("logged")
        by_step("ended", 3)
        steps = [train.State("ended", sampler=train.Sampler(ROWS, 4)).step]
        return steps + [parts(name)[2].step for name in ("counted", "logged")]

    assert results(rank) == [[3, 3, 3]]


def test_a_commit_that_saves_nothing_evaluates_no_condition_of_the_script():
    class Limit:
        reads = 0

        @property
        def is_reached(self):
            self.reads += 1
            return self.reads == 5

    def rank(_):
        (model, optimizer, state), limit = parts("saved"), Limit()
        while True:
            learn(model, optimizer, state, ROWS, None)
            if limit.is_reached:
                return state.step

    assert results(rank) == [5]


def test_reading_the_loop_keeps_no_old_tensor_alive_and_empties_no_locals():
    def rank(_):
        model, optimizer, state = parts("saved", notes=(notes := {}))
        for step in range(2):
            rows = ROWS.clone()
            alive.append(weakref.ref(rows))
            learn(model, optimizer, state, rows, None)
            notes["step"] = step
        return [each() is not None for each in alive], with_settings(7)

    def with_settings(rate):
        settings, notes = locals(), {}
        state = train.State("other", notes=notes)
        for step in range(2):
            state.commit()
            notes["step"] = step
        return settings["rate"]

    alive = []
    assert results(rank) == [([False, True], 7)]


def test_a_scheduler_that_steps_after_the_commit_misses_no_step():
    def script(folder, stop_at=None):
        restart()
        torch.manual_seed(0)
        model = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state = train.State(folder, model=model, optimizer=optimizer, schedule=schedule)
        for _ in range(state.step, 6):
            learn(model, optimizer, state, ROWS, stop_at)
            schedule.step()
        return model.weight.tolist()

    def rank(_):
        for stop_at in (2, 3, 4):
            with pytest.raises(SystemExit):
                script("saved", stop_at)
        assert script("saved") == script("calm")

    results(rank)


class Tracker:
    count = 0

    def step(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("source", ["dict", "scheduler", "method", "computed", "before"])
def test_a_loop_that_starts_at_a_count_from_after_the_commit_trains_no_step_twice(source):
    def script(folder, stop_at=None):
        restart()
        torch.manual_seed(0)
        model, notes = nn.Linear(3, 3), {"step": 0, "computed": 0, "before": 0}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        tracker = Tracker()
        others = {"lr": schedule, "notes": notes, "tracker": tracker}
        state = train.State(folder, model=model, optimizer=optimizer, **others)
        first = {"dict": notes["step"], "scheduler": schedule.last_epoch, "method": tracker.count}
        for step in range({**notes, **first}[source], 5):
            notes["before"] += 1
            learn(model, optimizer, state, ROWS * step, stop_at)
            schedule.step()
            tracker.step()
            notes["step"] = step + 1
            notes["COMPUTED".lower()] += 1
        return state.step, model.weight.tolist()

    def rank(_):
        with pytest.raises(SystemExit):
            script("saved", 3)
        assert [script("saved"), script("saved")] == [script("calm")] * 2

    results(rank)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_repeated_step_evaluates_the_weights_that_it_evaluated_in_its_first_run(is_sharded):
    def script(folder, stop_at=None):
        restart()
        torch.manual_seed(0)
        model, notes = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), {"scores": []}
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = train.State(folder, model=model, optimizer=optimizer, notes=notes)
        for step in range(state.step, 4):
            optimizer.zero_grad()
            model.train()(ROWS).square().mean().backward()
            optimizer.step()
            with torch.no_grad():
                score = model.eval()(ROWS).square().mean().item()
            if is_sharded:
                model.reshard()
            if step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            state.commit()
            notes["scores"].append(score)
        return notes

    def rank(_):
        with pytest.raises(SystemExit):
            script("saved", 2)
        assert script("saved") == script("calm")

    results(rank)


@pytest.mark.parametrize("has_second_state", [False, True])
def test_a_script_that_skips_its_finished_loop_can_still_train(has_second_state):
    def loop(model, optimizer, state):
        while True:
            learn(model, optimizer, state, ROWS, None)
            if state.step >= 2:
                break
        state.save()
        return model[0].weight.tolist()

    def rank(_):
        saved = loop(*parts("saved"))
        model, optimizer, state = parts("saved")
        if has_second_state:
            loop(model, optimizer, train.State("second", model=model, optimizer=optimizer))
        else:
            model(ROWS).square().mean().backward()
            optimizer.step()
        return state.step, model[0].weight.tolist() != saved

    assert results(rank) == [(1, True)]


def accumulating(folder, stop_at=None, *, is_stored, together=3):
    sampler = train.Sampler(ROWS, 2)
    model, optimizer, state = parts(folder, sampler=sampler)
    loader = DataLoader(ROWS, batch_sampler=sampler)
    n = len(loader)
    for _ in sampler.epochs(2):
        for i, rows in enumerate(loader) if is_stored else ():
            model(rows).square().mean().backward()
            if (i + 1) % together == 0 or i + 1 == n:
                optimizer.step()
                optimizer.zero_grad()
            if state.step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            state.commit()
        for i, rows in enumerate(loader) if not is_stored else ():
            model(rows).square().mean().backward()
            if (i + 1) % together == 0 or i + 1 == len(loader):
                optimizer.step()
                optimizer.zero_grad()
            state.commit()
    return model[0].weight.tolist()


def test_a_stored_length_is_refused_where_it_misses_a_step_and_nothing_is_lost():
    def rank(_):
        for together in (3, 1):
            with contextlib.suppress(SystemExit):
                accumulating(f"by-{together}", 3, is_stored=True, together=together)
        with pytest.raises(RuntimeError, match=r"i \+ 1 == n` misses the last optimizer step"):
            accumulating("by-3", is_stored=True)
        assert accumulating("by-3", is_stored=False) == accumulating("calm-3", is_stored=True)
        resumed = accumulating("by-1", is_stored=True, together=1)
        assert resumed == accumulating("calm-1", is_stored=True, together=1)

    results(rank)


def test_a_parameter_group_that_was_added_later_is_named_and_resumes_once_it_is_declared():
    def script(folder, last, *, is_declared=False):
        restart()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1, momentum=0.9)
        if is_declared:
            optimizer.add_param_group({"params": model[0].parameters()})
        state = train.State(folder, model=model, optimizer=optimizer)
        while state.step < last:
            model[0].requires_grad_(state.step >= 2)
            if state.step == 2 and not is_declared:
                optimizer.add_param_group({"params": model[0].parameters()})
            learn(model, optimizer, state, ROWS, None)
        state.save()
        return model[0].weight.tolist()

    def rank(_):
        script("saved", 4)
        with pytest.raises(RuntimeError, match="saved with 2 parameter groups and now has 1"):
            script("saved", 6)
        assert script("saved", 6, is_declared=True) == script("calm", 6)

    results(rank)


def test_the_start_of_a_resumed_epoch_does_not_change_sharded_weights_again():
    def script(folder, stop_at=None):
        restart()
        torch.manual_seed(0)
        model, sampler = nn.Linear(3, 3), train.Sampler(ROWS, 4)
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = train.State(folder, model=model, optimizer=optimizer, sampler=sampler)
        for _ in sampler.epochs(2):
            with torch.no_grad():
                model.weight.mul_(0.5)
            for rows in DataLoader(ROWS, batch_sampler=sampler):
                learn(model, optimizer, state, rows, stop_at)
        return model.weight.full_tensor().tolist()

    def rank(_):
        with pytest.raises(SystemExit):
            script("saved", 2)
        assert script("saved") == script("calm")

    results(rank)
