"""The numbers in the script's own variables survive a restart, and so does its last step's end."""

import contextlib
import math
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from forked_ranks import results
from replayed_training import ROWS
from small_training import restart
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader

from paceline import train

pytestmark = pytest.mark.usefixtures("folder")
SCORES = [5.0, 1.0, 4.0, 3.0, 2.0, 6.0]


class Loops:
    """Each loop uses a number that it does not register. `seen` has every use."""

    def __init__(self, folder, stop_at=None, **more):
        restart()
        torch.manual_seed(0)
        self.model, self.seen, self.stop_at = nn.Linear(3, 3), {"all": []}, stop_at
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.best_file = Path(f"{folder}.best")
        self.state = train.State(
            folder, model=self.model, optimizer=self.optimizer, seen=self.seen, **more
        )

    def update(self, rows=ROWS):
        self.optimizer.zero_grad()
        (loss := self.model(rows).square().mean()).backward()
        self.optimizer.step()
        if self.state.step + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        self.last_loss = loss.item()
        return loss

    def use(self, *values):
        self.seen["all"].append(values)

    def use_last_loss(self):
        self.use(self.last_loss)

    def step(self):
        loss = self.update()
        self.state.commit()
        return loss.item()

    def by_a_float(self):
        while self.state.step < 6:
            value = self.update().item()
            is_low, digits = value < 0.3, int(value * 1e6)
            self.state.commit(loss=value)
            self.use(value, is_low, digits)

    def by_a_tensor_of_the_callee(self):
        while self.state.step < 6:
            self.use(self.step())

    def by_an_attribute(self):
        while self.state.step < 6:
            self.update()
            self.state.commit()
            self.use_last_loss()

    def by_containers(self):
        losses, meter = [], SimpleNamespace(total=0.0, count=0)
        while self.state.step < 6:
            losses.append(self.update().item())
            named, pair = {"loss": losses[-1]}, (losses[-1], "text")
            meter.total, meter.count = meter.total + losses[-1], meter.count + 1
            self.state.commit()
            self.use(losses[-1], named["loss"], pair[0], meter.total / meter.count)

    def by_a_best_score_after_the_commit(self):
        best, bad = math.inf, 0
        while self.state.step < 6:
            self.update()
            score = SCORES[self.state.step]
            self.state.commit()
            if score < best:
                best, bad = score, 0
                self.best_file.write_text(str(score))
            else:
                bad += 1
        self.use(bad)

    def by_a_best_score_before_the_step(self):
        record = float("inf")
        while self.state.step < 6:
            if (score := SCORES[self.state.step]) < record:
                record = score
                self.best_file.write_text(str(score))
            self.update()
            self.state.commit()

    def outcome(self):
        assert sys.gettrace() is None
        best = self.best_file.exists() and self.best_file.read_text()
        return self.seen, best, self.model.weight.tolist()


@pytest.mark.parametrize("way", [name for name in vars(Loops) if name.startswith("by_")])
def test_a_resumed_loop_has_the_numbers_of_an_undisturbed_loop(way):
    def script(folder, stop_at=None):
        getattr(loops := Loops(folder, stop_at), way)()
        return loops.outcome()

    def rank(_):
        calm = script("calm")
        for at, stops in enumerate([[1], [3, 3], [2, 4]]):
            for stop_at in stops:
                with contextlib.suppress(SystemExit):
                    script(f"stopped-{at}", stop_at)
            assert script(f"stopped-{at}") == calm, stops

    results(rank)


@pytest.mark.parametrize("divides_by_index", [False, True])
def test_an_epoch_keeps_its_sums_and_the_best_score_unless_they_belong_to_an_index(
    divides_by_index,
):
    def by_length(loops, sampler, loader):
        best = 99
        for epoch in sampler.epochs(4):
            total, count = 0.0, 0
            for rows in loader:
                total += loops.update(rows).item()
                loops.state.commit()
                count += len(rows)
            loops.use(total / len(loader), count)
            if SCORES[epoch] < best:
                best = SCORES[epoch]
                loops.best_file.write_text(str(best))

    def by_index(loops, sampler, loader):
        for _ in sampler.epochs(4):
            total = 0.0
            for at, rows in enumerate(loader):
                loops.update(rows)
                total += 1
                mean = total / (at + 1)
                loops.state.commit()
            loops.use(mean)

    def script(folder, stop_at=None):
        loops = Loops(folder, stop_at, sampler=(sampler := train.Sampler(ROWS, 4)))
        loop = by_index if divides_by_index else by_length
        loop(loops, sampler, DataLoader(ROWS, batch_sampler=sampler))
        return loops.outcome()

    def rank(_):
        for stop_at in (2, 8, 10):
            with pytest.raises(SystemExit):
                script("saved", stop_at)
        assert script("saved") == script("calm")

    results(rank)


def test_a_time_limit_and_a_request_to_stop_start_anew():
    def script(limit):
        loops, began = Loops("saved"), time.monotonic()
        while loops.state.step < 5:
            loops.update()
            spent = time.monotonic() - began + limit
            flag = torch.tensor(float(limit))
            is_asked = bool(flag.item())
            loops.state.commit()
            if spent > 1000 or is_asked:
                break
        loops.state.save()
        return loops.state.step

    assert results(lambda _: [script(2000), script(0)]) == [[1, 5]]


@pytest.mark.parametrize(("way", "size"), [("range", 2), ("break", 1), ("epochs", 1)])
def test_the_checkpoint_of_the_last_step_has_the_average_from_after_its_commit(way, size):
    def script(folder, total=4):
        torch.manual_seed(0)
        average, sampler = swa_utils.AveragedModel(nn.Linear(3, 3)), train.Sampler(ROWS, 7)
        more = {"sampler": sampler} if way == "epochs" else {}
        loops = Loops(folder, total=total, average=average, **more)
        for _ in range(loops.state.step, total) if way == "range" else ():
            loops.step()
            average.update_parameters(loops.model)
        while way == "break":
            loops.step()
            average.update_parameters(loops.model)
            if loops.state.step >= total:
                break
        for _ in sampler.epochs(total // 2) if way == "epochs" else ():
            for _ in sampler:
                loops.step()
            average.update_parameters(loops.model)
        kept = average.module.weight.tolist()
        average.module.weight.data.zero_()  # what follows the loop is no part of training
        saved = torch.load(max(Path(folder).glob("step-*[0-9]/state.pt")))
        assert saved["step"] == total and saved["average"]["module.weight"].tolist() == kept
        return kept, loops.outcome()

    def rank(_):
        assert [script("saved"), script("saved")] == [script("calm")] * 2
        assert script("saved", 6) == script("longer", 6)

    results(rank, size)


def test_a_loop_without_a_total_saves_its_last_step_although_an_average_has_changed():
    def script(folder, last):
        torch.manual_seed(0)
        loops = Loops(folder, average=(average := swa_utils.AveragedModel(nn.Linear(3, 3))))
        for _ in range(loops.state.step, last):
            loops.step()
            average.update_parameters(loops.model)
        del loops
        saved = torch.load(max(Path(folder).glob("step-*[0-9]/state.pt")))
        assert saved["average"]["module.weight"].equal(average.module.weight)
        return saved["step"], average.module.weight.tolist()

    def rank(_):
        assert [script("saved", 3), script("saved", 3)] == [script("calm", 3)] * 2
        assert script("saved", 5) == script("longer", 5)

    results(rank)
