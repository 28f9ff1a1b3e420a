"""A small model that trains with `State`, in real ranks over gloo and with no supervisor."""

import os
from typing import ClassVar

import torch
from forked_ranks import run
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from paceline import train
from paceline.train import sigterm
from paceline.train.resume import experiment


def pod(name):
    return {"PACELINE_MEMORY": os.path.abspath(f"memory-{name}")}


def one_pod(rank):
    return pod(0)


def restart():
    """What follows counts as another process."""
    experiment._PROCESS, sigterm._received = os.urandom(8).hex(), False


def saved():
    return sorted(name for name in os.listdir("saved") if name.startswith("step-"))


class Training:
    """Every rank has the same batch, so the weights depend on nothing but the step."""

    # A State that is freed saves its last commit. These ranks end as if they were killed.
    made: ClassVar[list] = []

    def __init__(self, *, sharded=False, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(50, 101), nn.Tanh(), nn.Linear(101, 2)).double()
        if sharded:
            mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
            fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.state = train.State("saved", model=self.model, optimizer=self.optimizer, **options)
        self.start = self.state.step, self.state.source
        self.made.append(self)

    def to(self, step, *, saving=()):
        while self.state.step < step:
            dice = torch.Generator().manual_seed(self.state.step)
            self.optimizer.zero_grad()
            self.model(torch.randn(4, 50, generator=dice).double()).square().mean().backward()
            self.optimizer.step()
            self.state.commit()
            if self.state.step in saving:
                self.state.save(keep=False)
        return self

    def outcome(self):
        whole = [
            p.full_tensor() if hasattr(p, "placements") else p for p in self.model.parameters()
        ]
        return *self.start, [float(each.detach().square().sum()) for each in whole]


def resume(size=1, env=lambda rank: {}, **options):
    """The step, the source, the weights at step 9, and what rank 0 said."""
    ended = run(lambda _: Training(**options).to(9).outcome(), size, env)
    assert [each[:2] for each in ended] == [(0, ended[0].result)] * size, ended
    return *ended[0].result, ended[0].said
