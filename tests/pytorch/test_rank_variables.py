"""A spare becomes what a process of the lost rank would be, or it refuses and changes nothing."""

import builtins
import os
import pickle
import runpy
import textwrap
import types

import forked_ranks
import pytest

from paceline.train.in_place.spare import rank_variables

SCRIPT = """
import argparse, builtins, dataclasses, enum, functools, itertools, logging, os, random, time
from pathlib import Path
import numpy as np, torch
from torch.utils.data import DataLoader, DistributedSampler
os.environ.setdefault("RANK", "0")

def main():
    rank, registered = int(os.environ["RANK"]), []
    started, pid = time.time(), os.getpid()
{setup}
    outcome = builtins.State(registered)
    return outcome, repr(({result}))

builtins.ended = main()
"""


def state(skip):
    mine = rank_variables.describe(skip)
    return rank_variables.adopt(mine, *OTHERS, skip) if OTHERS else mine  # noqa: F821


@pytest.fixture
def run(tmp_path):
    """Returns the reason for a refusal, and `result` in the spare, in rank 0 and in rank 2."""

    def process(rank, others=()):
        def live(_):
            os.chdir(tmp_path)
            library = {"__name__": "paceline", "rank_variables": rank_variables, "OTHERS": others}
            builtins.State = types.FunctionType(state.__code__, library)
            runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
            return builtins.ended

        return forked_ranks.results(live, env=lambda _: {"RANK": str(rank)})[0]

    def run(setup, result="rank"):
        setup = textwrap.indent(textwrap.dedent(setup), "    ")
        (tmp_path / "script.py").write_text(SCRIPT.format(setup=setup, result=result))
        (wanted, first), (placeholder, last) = process(0), process(2)
        assert len(pickle.dumps(wanted)) < 1 << 20
        return *process(2, (placeholder, wanted)), first, last

    return run


def test_plain_values_are_set_wherever_they_are(run, tmp_path):
    (tmp_path / "helpers.py").write_text(
        "import os\nRANK = int(os.environ['RANK'])\ndef is_main(): return RANK == 0"
    )
    setup = """
        import sys; sys.path.insert(0, ".")
        from helpers import is_main
        global PATH, Config
        PATH = Path(f"out/{rank}")
        class Config:
            verbose = rank == 0
        @dataclasses.dataclass(frozen=True)
        class Place:
            rank: int
        args, place = argparse.Namespace(rank=rank, pair=(rank, 3)), Place(rank)
        settings = {"seeds": [1, 5 + rank], "best": 0.0 if rank == 0 else float("nan")}
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        model[0].is_master = rank == 0
        registered += [model, torch.optim.SGD(model.parameters())]
        data = list(range(1_000_000))
        loader = DataLoader(data, sampler=DistributedSampler(data, 3, rank))
        tensor, array = torch.tensor([rank, 1.0]), np.full(3, rank)
        generators = torch.Generator().manual_seed(rank), random.Random(rank)
        new, old = np.random.default_rng(rank), np.random.RandomState(rank)
        log = open("log", "a")
        def get_rank():
            return rank
        if rank == 0:
            os.makedirs("out", exist_ok=True)
            only_here = 7
    """
    result = """
        is_main(), PATH, Config.verbose, args, place, settings, model[0].is_master, get_rank(),
        next(iter(loader)), tensor, array, torch.rand(1, generator=generators[0]),
        generators[1].random(), new.random(), old.rand(), locals().get("only_here"),
        pid == os.getpid()
    """
    reason, spare, first, last = run(setup, result)
    assert (reason, spare) == ("", first)
    assert first != last


def test_a_field_that_is_only_named_rank_is_no_obstacle(run):
    setup = """
        import typing
        class Line(typing.NamedTuple):
            rank: int
    """
    reason, spare, first, _ = run(setup)
    assert (reason, spare) == ("", first)


def test_a_spare_appends_to_the_logs_of_its_rank(run, tmp_path):
    setup = """
        own, losses = open(f"log-{rank}", "a"), None
        write = own.write
        if rank == 0:
            losses = open("losses", "w")
            with open("settings", "w") as file:
                file.write("{}")
    """
    result = "write('step '), own.close(), losses and (losses.write('loss '), losses.close())"
    assert run(setup, result)[0] == ""
    written = [(tmp_path / name).read_text() for name in ("log-0", "log-2", "losses")]
    assert written == ["step step ", "step ", "loss loss "]


@pytest.mark.parametrize(
    ("setup", "named"),
    [
        ("writer = argparse.Namespace() if rank == 0 else None", "writer"),
        ("log = open(f'log-{rank}', 'a+')", "log"),
        ("log = open(f'log-{pid}-{rank}', 'a')", "log"),
        ("shard = list(range(30000))[rank::3]", "shard"),
        ("shard = [{'at': at} for at in range(300)][rank::3]", "shard"),
        ("shard = torch.arange(300000)[rank::3].clone()", "shard"),
        ("shard = np.arange(300000)[rank::3].copy()", "shard"),
        ("row = torch.eye(3)[rank]", "row"),
        ("mask = torch.zeros(300000); mask[rank + 5] = 1", "mask"),
        ("slots = type('Slots', (), {'__slots__': ['a']})(); slots.a = rank", "slots"),
        ("stream = itertools.count(rank)", "stream"),
        ("scale = functools.partial(max, rank)", "scale"),
        ("hook = (lambda: 0) if rank == 0 else print", "hook"),
        ("mode = enum.Enum('Mode', 'A B C')(rank + 1)", "mode"),
        ("device = torch.device('cuda', rank)", "device"),
        ("seed = time.time_ns() + rank", "seed"),
        ("logging.getLogger('a').setLevel(20 if rank == 0 else 30)", "the logger a"),
        ("if rank: builtins.print = lambda *_: None", "print"),
        ("if rank: os.environ['WANDB_MODE'] = 'disabled'", "environ"),
        ("import pytest\nif rank == 0: pytest.approx(1)", "pytest"),
        ("many = [[[at] * 30 for at in range(30)] for _ in range(30)]", "the script has too many"),
    ],
)
def test_anything_else_is_refused_and_nothing_changes(run, setup, named):
    reason, spare, _, last = run(setup)
    assert reason.startswith(named)
    assert spare == last


def test_no_code_of_the_script_runs(run):
    setup = """
        calls = []
        class Lazy(list):
            def __getattribute__(self, name): calls.append(name)
            def __len__(self): calls.append("len")
            def __iter__(self): calls.append("iter")
            def __repr__(self): calls.append("repr")
            __dict__ = property(lambda self: calls.append("dict"))
        class Proxy:
            __getattribute__, __eq__, __bool__ = Lazy.__getattribute__, Lazy.__len__, Lazy.__len__
        lazy, proxy, sparse = Lazy([1]), Proxy(), torch.eye(2).to_sparse()
    """
    assert run(setup, "rank, calls")[:2] == ("", "(0, [])")
