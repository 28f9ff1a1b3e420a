"""A resumed run skips no code after its commit, however indirectly the loop reaches that code."""

import contextlib
import dataclasses
import operator
import os
import random
import signal
import time

import pytest
import torch
from forked_ranks import results
from replayed_training import ROWS, learn, parts
from small_training import restart
from torch import nn
from torch.utils.data import DataLoader

from paceline import train

pytestmark = pytest.mark.usefixtures("folder")


class Average:
    """An average of the weights that is not a module. `size` and `seconds` make a copy costly."""

    def __init__(self, size=1, seconds=0):
        self.weights, self.seconds = torch.zeros(size, 3, 3), seconds

    def __call__(self, model):
        self.weights.lerp_(model[0].weight.detach(), 0.5)

    def state_dict(self):
        began = time.thread_time()
        while time.thread_time() < began + self.seconds:
            pass
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights.copy_(state["weights"])


class Trainer:
    """Each way hides the code after the commit in another kind of call."""

    def __init__(self, folder, **costs):
        self.notes, self.average = {"scores": [], "bad": 0}, Average(**costs)
        self.model, self.optimizer, self.state = parts(
            folder, notes=self.notes, average=self.average
        )
        self.callbacks = [self.evaluate]

    def run(self, way, stop_at):
        self.is_done, self.stop_at = self.state.step >= 8, stop_at
        return way(self), self.notes, self.average.weights[0].tolist(), self.state.step

    def step(self):
        learn(self.model, self.optimizer, self.state, ROWS, self.stop_at)

    def step_and_average(self):
        self.step()
        self.average(self.model)

    @torch.no_grad()
    def evaluate(self):
        self.notes["scores"].append(self.model(ROWS).sum().item())

    def check(self):
        self.is_done = self.state.step >= 5

    def in_a_method(self):
        while self.state.step < 8:
            self.step()
            self.evaluate()

    def in_callbacks(self):
        while self.state.step < 8:
            self.step()
            for callback in self.callbacks:
                callback()

    def in_the_committing_method(self):
        while self.state.step < 8:
            self.step_and_average()

    def by_a_flag(self):
        while not self.is_done:
            self.step()
            self.check()

    def by_a_called_condition(self):
        while True:
            self.step()
            if max(self.state.step, 0) >= 5:
                break

    def by_drawing(self):
        while self.state.step < 8:
            self.step()
            get_batch()
        return get_batch().tolist()


def get_batch():
    return ROWS[torch.randint(len(ROWS), (4,))] * random.random()


@pytest.mark.parametrize(
    ("way", "costs"),
    [
        (Trainer.in_a_method, {}),
        (Trainer.in_callbacks, {}),
        (Trainer.in_the_committing_method, {}),
        (Trainer.in_the_committing_method, {"size": 40_000}),
        (Trainer.in_the_committing_method, {"seconds": 0.003}),
        (Trainer.by_a_flag, {}),
        (Trainer.by_a_called_condition, {}),
        (Trainer.by_drawing, {}),
    ],
)
def test_code_after_the_commit_is_not_skipped_when_it_is_in_a_function(way, costs):
    def script(folder, stop_at=None):
        random.seed(0)
        trainer = Trainer(folder, **costs)
        return trainer.run(way, stop_at), trainer.model[0].weight.tolist()

    def rank(_):
        for stop_at in (1, 2, 5):
            with pytest.raises(SystemExit):
                script(f"at-{stop_at}", stop_at)
            assert script(f"at-{stop_at}") == script(f"calm-{stop_at}"), stop_at

    results(rank)


class Halving:
    def after_step(self):
        self.schedule.step()


@dataclasses.dataclass(slots=True)
class Callback(Halving):
    schedule: object

    def after_step(self):
        super(Callback, self).after_step()


class Loops:
    """Each loop reaches a registered object, or its own end, in an indirect way."""

    def __init__(self, folder, stop_at):
        restart()
        torch.manual_seed(0)
        self.model, self.notes = nn.Sequential(nn.Linear(3, 3)), {"minibatch": 0, "best": 9.0}
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        names = ("model", "optimizer", "schedule", "notes")
        self.state = train.State(folder, **{name: getattr(self, name) for name in names})
        self.stop_at, self.count = stop_at, self.state.step

    def update(self):
        self.optimizer.zero_grad()
        self.model(ROWS).square().mean().backward()
        self.optimizer.step()
        if self.state.step + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def step(self):
        self.update()
        self.state.commit()
        self.count += 1
        return self.count

    def by_groups(self):
        while self.state.step < 5:
            self.step()
            for group in self.optimizer.param_groups:
                group["lr"] /= 2

    def by_a_layer(self):
        layer = self.model[0]
        while self.state.step < 5:
            self.step()
            layer.weight.data.mul_(0.9)

    def by_a_wrapper(self):
        parallel = nn.parallel.DistributedDataParallel(self.model)
        while self.state.step < 5:
            self.step()
            next(parallel.parameters()).data.mul_(0.9)

    def by_values(self):
        schedules = {"main": self.schedule}
        while self.state.step < 5:
            self.step()
            for schedule in schedules.values():
                schedule.step()

    def by_a_base_class(self):
        callback = Callback(self.schedule)
        while self.state.step < 5:
            self.step()
            callback.after_step()

    def by_a_method_as_an_argument(self):
        schedule = self.schedule
        while self.state.step < 5:
            self.step()
            operator.call(schedule.step)

    def by_a_count_of_the_callee(self):
        while self.state.step < 5:
            self.step()
            if self.count % 2 == 0:
                self.schedule.step()

    def by_a_returned_count(self):
        count = self.count
        while count < 5:
            count = self.step()
            if count % 2 == 0:
                self.schedule.step()

    def by_a_returned_condition(self):
        while True:
            if self.step() >= 2:
                break

    def by_an_exception(self):
        with contextlib.suppress(StopIteration):
            while True:
                self.step()
                if self.count >= 2:
                    raise StopIteration

    def by_an_else(self):
        while self.state.step < 5:
            try:
                self.step()
            except RuntimeError:
                continue
            else:
                self.schedule.step()

    def by_a_generator(self):
        def steps():
            while self.state.step < 5:
                self.step()
                yield

        for _ in steps():
            self.schedule.step()

    def by_a_count_of_minibatches(self):
        for _ in range(self.notes["minibatch"], 5):
            self.notes["minibatch"] += 1
            self.step()
            self.schedule.step()

    def by_a_random_evaluation(self):
        while self.state.step < 5:
            self.update()
            score = self.model(torch.randn(4, 3)).sum().item()
            self.state.commit()
            self.notes["minibatch"] += score

    def by_a_match(self):
        while self.state.step < 5:
            match self.count:
                case _:
                    self.step()
                    self.schedule.step()

    def by_an_outer_call(self):
        notes = self.notes
        while self.state.step < 5:
            notes.setdefault("counts", []).append(self.step())

    def by_a_minimum_improvement(self):
        while self.state.step < 8:
            self.update()
            if (score := self.model(ROWS).square().mean().item()) >= self.notes["best"] - 1e-9:
                return
            self.notes["best"] = score
            self.state.commit()
            self.schedule.step()

    def by_a_new_best_score(self):
        while self.state.step < 8:
            self.update()
            score = self.model(ROWS).square().mean().item()
            is_best, self.notes["best"] = score < self.notes["best"], min(score, self.notes["best"])
            self.state.commit()
            self.notes["minibatch"] += is_best


@pytest.mark.parametrize("way", [name for name in vars(Loops) if name.startswith("by_")])
def test_code_after_the_commit_is_not_skipped_when_its_effect_is_indirect(way):
    def script(folder, stop_at=None):
        getattr(loops := Loops(folder, stop_at), way)()
        return loops.state.step, loops.notes, loops.model[0].weight.tolist()

    def rank(_):
        with pytest.raises(SystemExit):
            script("saved", 2)
        assert script("saved") == script("calm")

    results(rank)


@pytest.mark.parametrize("is_per_epoch", [False, True])
def test_code_after_the_commit_of_a_batch_or_a_whole_epoch_is_not_skipped(is_per_epoch):
    def script(folder, stop_at=None):
        sampler, notes = train.Sampler(ROWS, 4), {"all": []}
        model, optimizer, state = parts(folder, sampler=sampler, notes=notes)

        def end_step():
            score = model(torch.randn(4, 3)).sum().item()
            if state.step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            state.commit()
            notes["all"].append(score)

        for _ in sampler.epochs(3):
            for rows in DataLoader(ROWS, batch_sampler=sampler):
                optimizer.zero_grad()
                model(rows).square().mean().backward()
                optimizer.step()
                if not is_per_epoch:
                    end_step()
            if is_per_epoch:
                end_step()
        return notes, model[0].weight.tolist()

    def rank(_):
        with pytest.raises(SystemExit):
            script("saved", 2)
        assert script("saved") == script("calm")

    results(rank)


def test_an_evaluation_before_the_step_is_not_repeated_where_it_found_the_best_model():
    def script(folder, stop_at=None):
        model, optimizer, state = parts(folder, notes=(notes := {"best": 9.0}))
        while state.step < 5:
            if state.step == 2 and (score := model.eval()(ROWS).sum().item()) < notes["best"]:
                notes["best"], best[folder] = score, model[0].weight.tolist()
            learn(model, optimizer, state, ROWS, stop_at)
            model(ROWS)

    def rank(_):
        with pytest.raises(SystemExit):
            script("saved", 3)
        script("saved"), script("calm")
        assert best["saved"] == best["calm"]

    best = {}
    results(rank)


def test_a_finished_run_that_starts_again_has_the_average_from_after_its_last_commit():
    def script():
        model, optimizer, state = parts("saved", average=(average := Average()), total=3)
        for _ in range(state.step, 3):
            learn(model, optimizer, state, ROWS, None)
            average(model)
        return state.step, average.weights.tolist()

    ((first, *later),) = results(lambda _: [script() for _ in range(3)])
    assert later == [first] * 2


def test_reading_the_loop_calls_no_method_of_the_script():
    class Settings:
        __slots__ = ("rate",)

        def __getattr__(self, name):
            raise KeyError(name)

    class Head(nn.Module):
        def parameters(self, part):
            raise KeyError(part)

    def rank(_):
        (model, optimizer, state), settings, head = parts("saved"), Settings(), Head()
        for step in range(2):
            learn(model, optimizer, state, ROWS, None)
            if step > 5:
                print(settings.rate, head)
        return state.step

    assert results(rank) == [2]


def test_a_rank_that_joins_during_a_replay_does_not_draw_the_batches_of_rank_0():
    def script(rank, stop_at=None):
        random.seed(rank)
        model, optimizer, state = parts("saved")
        rows = get_batch()
        for _ in range(state.step, 6):
            model(rows).square().mean().backward()
            optimizer.step()
            rows = get_batch()
            if state.step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            state.commit()
        return rows.tolist()

    def stopped(rank):
        with pytest.raises(SystemExit):
            script(rank, 3)

    results(stopped)
    first, second = results(script, 2)
    assert first != second


def test_an_evaluation_on_one_rank_after_the_commit_is_not_skipped():
    def script(folder, rank, stop_at=None):
        model, optimizer, state = parts(folder, notes=(notes := {"scores": []}))
        while state.step < 6:
            learn(model, optimizer, state, ROWS, stop_at)
            if rank == 0:
                notes["scores"].append(model(ROWS).sum().item())
        return notes

    def rank(number):
        with pytest.raises(SystemExit):
            script("saved", number, 1)
        assert script("saved", number) == script("calm", number)

    results(rank, 2)


@pytest.mark.parametrize("size", [1, 2])
def test_a_batch_that_is_drawn_before_the_commit_for_the_next_step_is_drawn_again(size):
    def script(folder, rank, stop_at=None):
        random.seed(rank)
        model, optimizer, state = parts(folder, notes=(notes := {"step": 0}), total=8)
        model = nn.parallel.DistributedDataParallel(model) if size > 1 else model
        rows = get_batch()
        for _ in range(notes["step"], 8):
            optimizer.zero_grad()
            for _ in range(2):
                loss = model(rows).square().mean()
                rows = get_batch()
                loss.backward()
            optimizer.step()
            notes["step"] += 1
            if state.step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            state.commit()
        return [each.tolist() for each in model.parameters()]

    def rank(number):
        calm = script("calm", number)
        for at, stops in enumerate([[1, 1], [2, 2], [3, 4]]):
            for stop_at in stops:
                with contextlib.suppress(SystemExit):
                    script(f"stopped-{at}", number, stop_at)
            assert script(f"stopped-{at}", number) == calm, stops

    results(rank, size)
