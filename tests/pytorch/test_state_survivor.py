"""A `State` that does not recover in place: a survivor saves the last commit."""

import os
import signal
import sys

import pytest
import torch
from forked_ranks import results, run
from small_training import one_pod
from torch import nn

from paceline import train
from paceline.train import state as states
from paceline.train.saving import at_fault

pytestmark = pytest.mark.usefixtures("folder")


def env(rank):
    return {**one_pod(rank), at_fault.SWITCH_VARIABLE: "1"}


def training(directory, *, victim=None, is_late=False, is_local=False):
    """As nanoGPT, it has no Sampler, and draws each batch in the step before."""

    def loop(rank):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
        wrap = nn.parallel.DistributedDataParallel
        model = layers if is_local else wrap(layers, broadcast_buffers=False)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        scheduler, notes = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), {"sum": 0.0}
        torch.manual_seed(1 + rank)
        objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "notes": notes}
        state = train.State(directory, total=12, **objects)
        resumed, batch = state.step, torch.randn(4, 3)
        while state.step < 12:
            loss = model(batch).square().mean()
            if (rank, state.step, is_late) == (victim, 7, False):
                os.kill(os.getpid(), signal.SIGKILL)
            batch = torch.randn(4, 3)
            loss.backward()
            if (rank, state.step, is_late) == (victim, 7, True):
                os.kill(os.getpid(), signal.SIGKILL)
            if is_local:
                torch.distributed.barrier()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            notes["sum"] += batch.sum().item()
            state.commit()
        return resumed, notes, {name: each.tolist() for name, each in layers.state_dict().items()}

    def live(rank):
        at_fault._COST_SHARE = 1e9  # these steps are too short for a journal
        try:
            return loop(rank)
        except RuntimeError as error:  # a fork ends without Python's own exit
            sys.last_value = error
            states._at_exit()
            raise

    return live


@pytest.mark.parametrize(
    ("fault", "is_saved"),
    [
        ({"victim": 0}, True),
        ({"victim": 1}, True),
        ({"victim": 1, "is_late": True}, False),  # the survivor has made a step alone
        ({"victim": 1, "is_local": True}, False),  # each rank has its own weights
    ],
)
def test_the_last_commit_is_saved_exactly_or_not_at_all(fault, is_saved):
    kind = {"is_local": fault.get("is_local", False)}
    expected = results(training("calm", **kind), 2, env)
    said = "".join(each.said for each in run(training("saved", **fault), 2, env))
    assert ("training was interrupted; step 7 is saved" in said) == is_saved, said
    resumed = results(training("saved", **kind), 2, env)
    assert [each[1:] for each in resumed] == [each[1:] for each in expected]
    assert not is_saved or resumed[0][0] == 5  # it repeats two steps, to draw the batch
