"""A job without a fault must not notice that its process group has been replaced."""

import copy
import gc
import io
import json
import os
import socket
import threading
import weakref
from datetime import timedelta

import pytest
import torch
from forked_ranks import results, run
from torch import distributed, nn
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from paceline import train
from paceline.train.in_place import live_group, membership, sealing, startup, stores
from paceline.train.in_place.ddp import Modules
from paceline.train.in_place.process_group import ReplaceableGroup
from paceline.train.objects.registry import Registry


def serve(listener):
    """Answers as the supervisor of a first member does."""

    def talk(connection):
        for line in connection.makefile():
            if "watch" in (message := json.loads(line)):
                told = {"size": 2, "rank": message["rank"], "address": "127.0.0.1"}
                connection.sendall(json.dumps(told).encode() + b"\n")
            elif "ask" in message:
                connection.sendall(b'{"body": null}\n')

    while True:
        threading.Thread(target=talk, args=[listener.accept()[0]], daemon=True).start()


def in_two_ranks(directory, script):
    def rank_main(rank):
        distributed.barrier()  # or the other rank may still be connecting to this group
        distributed.destroy_process_group()
        listener = socket.create_server(str(directory / f"s{rank}"), family=socket.AF_UNIX)
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", PACELINE_IN_PLACE="1")
        os.environ["PACELINE_SOCKET"] = listener.getsockname()
        startup.install()
        distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
        return script(rank)

    return results(rank_main, 2)


def fit(directory, after_commit=lambda model, step: None, *, sampled=True, **options):
    """Trains for five steps. Returns a weak reference to the model, and its weight."""
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False), **options)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), torch.ones(10, 1)
    sampler = train.Sampler(data, 2)
    objects = {"sampler": sampler} if sampled else {}
    state = train.State(directory, model=model, optimizer=optimizer, total=5, **objects)
    for batch in DataLoader(data, batch_sampler=sampler):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        state.commit()
        after_commit(model, state.step)
    return weakref.ref(model.module), round(model.module.weight.item(), 3)


TRAINED = -0.507


def is_replaced():
    return isinstance(distributed.group.WORLD, ReplaceableGroup)


def test_every_kind_of_collective_works_while_the_job_trains(tmp_path):
    def script(rank):
        first, found = distributed.group.WORLD, {}

        def total(value):
            value = value.clone()
            distributed.all_reduce(value)
            return value / distributed.get_world_size()

        def use(model, step):
            if step != 4:
                return
            mine = torch.tensor([1.0 + rank])
            found["first"] = distributed.get_rank(first), distributed.get_backend(first)
            distributed.broadcast(sent := mine.clone(), src=1, group=first)
            found["sent"] = sent.item()
            gathered = functional.all_gather_tensor(mine, 0, distributed.group.WORLD)
            found["gathered"] = gathered.tolist()
            found["compiled"] = torch.compile(total, backend="eager", fullgraph=True)(mine).item()
            with pytest.raises(RuntimeError):
                distributed.all_gather([torch.zeros(3), torch.zeros(3)], mine)
            distributed.monitored_barrier()

        return fit(tmp_path / "state", use)[1], is_replaced(), found

    for rank, result in enumerate(in_two_ranks(tmp_path, script)):
        found = {"first": (rank, "gloo"), "sent": 2, "gathered": [1, 2], "compiled": 1.5}
        assert result == (TRAINED, True, found)


def test_a_model_can_be_copied_is_freed_and_may_be_followed_by_another(tmp_path):
    def script(rank):
        def save(model, step):
            torch.save(model, file := io.BytesIO())
            assert b"paceline" not in file.getvalue()
            assert "_pre_forward" not in vars(copy.deepcopy(model))

        gc.disable()
        model, weight = fit(tmp_path / "first", save)
        is_freed = model() is None
        second = fit(tmp_path / "second", static_graph=True)[1]
        was_replaced = is_replaced()
        distributed.destroy_process_group()
        distributed.init_process_group("gloo", f"file://{tmp_path}/again", rank=rank, world_size=2)
        return weight, is_freed, second, was_replaced, fit(tmp_path / "third")[1]

    assert in_two_ranks(tmp_path, script) == [(TRAINED, True, TRAINED, True, TRAINED)] * 2


@pytest.mark.parametrize("cause", ["objects", "variable", "network", "options"])
def test_the_job_keeps_its_own_group_if_one_rank_cannot_recover_in_place(tmp_path, cause):
    def unreachable(*_):
        raise TimeoutError

    def script(rank):
        if cause == "network":
            live_group._CONNECT_TIMEOUT = timedelta(seconds=0.2)
        if rank and cause == "variable":
            del os.environ["PACELINE_IN_PLACE"]
        if rank and cause == "network":
            stores.Stores.of = unreachable
        if cause == "options":  # as every collective of an older PyTorch
            distributed.group.WORLD.allreduce([torch.ones(1)]).wait()
        return fit(tmp_path / "state", sampled=cause != "objects" or not rank)[1], is_replaced()

    assert in_two_ranks(tmp_path, script) == [(TRAINED, False)] * 2


def test_a_store_neither_shows_nor_accepts_a_value_without_the_key(monkeypatch):
    store = distributed.HashStore()
    stores.put(store, "variables", {"token": "hf_secret"})
    assert stores.get(store, "variables") == {"token": "hf_secret"}
    assert b"hf_secret" not in store.get("variables/0")
    monkeypatch.setattr(sealing, "key", "another")
    with pytest.raises(RuntimeError, match="no rank of this round"):
        stores.get(store, "variables")


def test_a_frozen_weight_that_no_joiner_would_get_is_an_obstacle():
    def script(rank):
        layers = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1))
        model = DistributedDataParallel(layers)
        return [Modules(Registry({"model": each})).obstacle for each in (model, layers[1])]

    assert results(script) == [["", "a DDP module has parameters that are not registered in State"]]


def test_a_joiner_that_must_exit_saves_nothing(tmp_path):
    def script(rank):
        try:
            membership.exit_stopped()
        finally:
            (tmp_path / "model.pt").touch()

    (ended,) = run(script, env=lambda rank: {"PACELINE_JOIN": "1"})
    assert (ended.code, list(tmp_path.iterdir())) == (143, [])
