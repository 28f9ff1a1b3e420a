"""State that differs between the ranks: each rank gets its own back, or the size is refused."""

import os
from pathlib import Path

import pytest
import torch
from forked_ranks import results, run
from small_training import one_pod, pod, saved
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from paceline import train
from paceline.train.objects import fingerprints

pytestmark = pytest.mark.usefixtures("folder")


def experts(rank, last, *, width, folder="saved", saves=True):
    """The experts start alike, and differ only from step 3. Each rank has a stage of its own."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"shared": nn.Linear(4, 4), "expert": nn.Linear(4, width)})
    stage = nn.ModuleDict({f"layer{rank}": nn.Linear(4, 2 + rank)})
    optimizer = torch.optim.Adam([*model.parameters(), *stage.parameters()])
    loader = {"position": 0, "seen": torch.zeros(3)}
    state = train.State(folder, model=model, stage=stage, optimizer=optimizer, loader=loader)
    while state.step < last:
        own = torch.full([4], 1.0 - 3 * rank * (state.step >= 2))
        optimizer.zero_grad()
        parts = model["shared"](torch.ones(4)), model["expert"](own), stage[f"layer{rank}"](own)
        sum(each.square().sum() for each in parts).backward()
        optimizer.step()
        loader["position"] += 1 + rank
        loader["seen"] += own[0]
        state.commit()
        if saves and state.step in (1, last):
            state.save()
    sums = [each.sum().item() for each in (*model.parameters(), *stage.parameters())]
    return state.source, sums, loader["position"], loader["seen"].tolist()


@pytest.mark.parametrize(
    ("width", "env", "saves", "source"),
    [
        (3, pod, True, "peer"),
        (50_000, pod, True, "peer"),
        (50_000, lambda _: {}, True, "disk"),
        (3, lambda _: {}, False, "disk"),
    ],
)
def test_experts_stages_and_loaders_resume_as_if_undisturbed(width, env, saves, source):
    calm = results(lambda rank: experts(rank, 6, width=width, folder="calm")[1:], 2)
    assert calm[0][0][2] != calm[1][0][2]
    results(lambda rank: experts(rank, 4, width=width, saves=saves), 2, env)
    before = saved()
    for size in (1, 3):
        for each in run(lambda rank: experts(rank, 6, width=width), size, env):
            assert "each of its 2 ranks has its own loader.position, model.expert." in each.said
    assert saved() == before
    resumed = results(lambda rank: experts(rank, 6, width=width), 2, lambda rank: env(2 * rank + 1))
    assert [each[1:] for each in resumed] == calm
    assert resumed[0][0] in (source, "disk")
    assert "expert.weight" in torch.load(Path("saved", saved()[-1], "state.pt"))["model"]


def test_ranks_that_share_memory_resume_their_own_from_it():
    calm = results(lambda rank: experts(rank, 6, width=50_000, folder="calm")[1:], 2)
    results(lambda rank: experts(rank, 4, width=50_000), 2, one_pod)
    resumed = results(lambda rank: experts(rank, 6, width=50_000), 2, one_pod)
    assert resumed == [("memory", *each) for each in calm]


class Counting(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, inputs):
        self.total += inputs.sum(0)
        return super().forward(inputs)


def test_ddp_with_batch_norm_keeps_each_ranks_buffers_and_still_resizes():
    def rank(number):
        layer, notes, counts = Counting(), {"loss": 0.0}, {"right": 0}
        model = nn.parallel.DistributedDataParallel(layer)
        objects = {"model": layer, "notes": notes, "counts": counts}
        state = train.State("saved", rank0_on_resize=["counts"], **objects)
        if not state.source:
            model(torch.rand(5, 2) + number).sum().backward()
            notes["loss"], counts["right"] = number + 0.5, number
            state.commit()
            state.save()
        return layer.running_mean.tolist(), layer.total.tolist(), notes, counts

    first = results(rank, 2)
    assert all(mine != theirs for mine, theirs in zip(*first, strict=True))
    assert results(rank, 2) == first
    assert results(rank, 3) == [first[0]] * 3
    assert sorted(os.listdir(Path("saved", saved()[0]))) == ["checkpoint.json", "state.pt"]


def test_stages_that_are_each_sharded_resume_only_at_their_size():
    def rank(number):
        size = distributed.get_world_size()
        mesh = init_device_mesh("cpu", (size, 1), mesh_dim_names=("stage", "shard"))
        model = fully_shard(nn.Linear(2, 2), mesh=mesh["shard"])
        state = train.State("saved", model=model)
        if not state.source:
            nn.init.constant_(model.weight, number)
            state.save()
        return model.weight.to_local().sum().item()

    assert results(rank, 2) == results(rank, 2) == [0, 4]
    assert "each of its 2 ranks has its own model.weight" in run(rank, 1)[0].said


def test_a_fingerprint_changes_with_any_value_sign_or_order():
    base, mask = torch.randn(40_840, dtype=torch.float64), torch.zeros(99_999, dtype=torch.bool)
    variants = [base, -base, base.flip(0), base.roll(1), base[1:], base.view(2, -1).t()]
    for at in (0, 8168, 40_839):
        variants += [base.clone(), mask.clone()]
        variants[-2][at], variants[-1][at] = base[at].nextafter(base[1]), True
    prints = [fingerprints.of_tensor(each) for each in variants]
    assert len(set(prints)) == len(variants)
    assert prints == [fingerprints.of_tensor(each.contiguous().clone()) for each in variants]
