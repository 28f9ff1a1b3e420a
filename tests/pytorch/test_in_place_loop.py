"""The script's loop repeats a step, or takes a peer's position, and its variables are right."""

import pickle
import sys
import textwrap
import threading
import types
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from paceline.train.in_place.script_loop.loop import Loop
from paceline.train.objects.registry import Registry

HEADER = """
import collections, itertools, json, os, pathlib, random, sys, time
import torch
import torch.distributed as dist
from tqdm import tqdm, trange

def cycle(loader):
    while True:
        yield from loader

class Meter:
    def __init__(self):
        self.sum = self.count = 0
    def update(self, value, n=1):
        self.sum += value * n
        self.count += n

def is_main_process():
    return dist.get_rank() == 0

def once(name):
    try:
        os.close(os.open(name, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def set_up():
    return dist.get_rank(), dist.get_world_size()

def evaluate():
    return model(torch.ones(1))
"""
BATCHES = 6


class State:
    """Runs a script as recovery in place does, with a void step after the fetch of `fault`."""

    def __init__(self, fault=None, peer=None, probe=None):
        self._step = self._position = 0
        self.seen, self.marks, self.reasons, self.answers = [], {}, [], []
        self._fault, self._peer, self._probe, self._is_void = fault, peer, probe, False
        self.model = torch.nn.Linear(1, 1)
        self.loop = Loop(Registry({"model": self.model}), lambda: self.step)
        if peer:
            self._step, self._position = peer[:2]
        self._begins = True

    @property
    def step(self):
        is_label = self._is_void and self._begins and self.loop.labels_output(sys._getframe(1))
        return self._step + is_label

    def commit(self, *values):
        self._begins = True
        if not self._is_void:
            self.seen.append(repr(values))
            self._step += 1

    def epochs(self, count):
        yield from range(self._position // BATCHES, count)

    def batches(self):
        end = (self._position // BATCHES + 1) * BATCHES
        while True:
            if self._begins and self._is_void:
                self._is_void, (_, self._position, captured) = False, self.marks[self.step]
                self.reasons.append(self.loop.restore(captured))
            if self._position >= end:
                return
            if self._peer:
                self.reasons.append(self.loop.restore(pickle.loads(pickle.dumps(self._peer[2]))))
                self._peer = None
            if self._begins:
                captured = self.loop.capture()
                self.marks[self.step] = self.step, self._position, captured
                self.answers.append(self._probe and self._probe(self.loop, captured))
                if self.step == self._fault:
                    self._fault, self._is_void = None, True
            self._begins = False
            self._position += 1
            yield [self._position - 1]


class Batches:
    def __init__(self, state):
        self._state = state

    def __iter__(self):
        return self._state.batches()

    def __len__(self):
        return BATCHES


# These methods stand for Paceline's code, and must not count as a part of the script.
for method in (State.batches, State.commit, State.epochs):
    names = {**globals(), "__name__": "paceline.train.state"}
    setattr(State, method.__name__, types.FunctionType(method.__code__, names))


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(source, *, in_function=False, rank=1, **options):
        source = textwrap.dedent(source)
        if in_function:
            source = f"def main():\n{textwrap.indent(source, '    ')}\nmain()\n"
        path = tmp_path / f"script{int(in_function)}.py"
        path.write_text(HEADER + source)
        state, script = State(**options), types.ModuleType("script")
        loader = DataLoader(range(100), batch_sampler=Batches(state))
        vars(script).update(state=state, loader=loader, model=state.model, RANK=rank)
        monkeypatch.setitem(sys.modules, "script", script)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: rank)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
        exec(compile(path.read_text(), str(path), "exec"), vars(script))
        return state

    return run


def in_epochs(header, body, before=""):
    lines = [before, "for epoch in state.epochs(2):", f"  for {header}:"]
    return "\n".join(lines + [f"    {line}" for line in body.split("\n")]) + "\n"


def counted(header):
    return in_epochs(header, "state.commit(epoch, i, batch)")


LOOPS = {
    "enumerate": counted("i, batch in enumerate(loader)"),
    "enumerate of tqdm": counted("i, batch in enumerate(tqdm(loader), start=1)"),
    "tqdm of enumerate": counted("i, batch in tqdm(enumerate(loader))"),
    "disabled tqdm": counted("i, batch in tqdm(enumerate(loader), disable=True)"),
    "zip with range": counted("i, batch in zip(range(1000, 1100), loader)"),
    "zip with count": counted("batch, i in zip(loader, itertools.count(5))"),
    "generator expression": counted("i, batch in enumerate(b + 1 for b in loader)"),
    "islice": """
        for batch in itertools.islice(cycle(loader), 12 - state.step):
            state.commit(batch)
    """,
    "range and next": """
        batches = cycle(loader)
        for step in trange(state.step, 12, disable=RANK != 0):
            lr = 0.1 * step
            batch = next(batches)
            state.commit(step, lr, batch)
    """,
    "new iterator after each pass": """
        batches, step = iter(loader), 0
        while step < 12:
            with torch.no_grad():
                try:
                    batch = next(batches)
                except StopIteration:
                    batches = iter(loader)
                    batch = next(batches)
            step += 1
            state.commit(step, batch)
    """,
    "inner loop that accumulates": """
        batches = enumerate(cycle(loader))
        for step in range(12):
            total = 0
            for part in range(2):
                i, batch = next(batches)
                total += batch.item() * part + i
            state.commit(step, total)
    """,
    "offset from the first step": """
        first = state.step
        for i, batch in enumerate(cycle(loader)):
            state.commit(first + i)
            if state.step == 12:
                break
    """,
    "variables": in_epochs(
        "batch in loader",
        "count += 1\ntotal += batch[0]\nlosses.append(count)\nrecent.append(count)\n"
        "sums[count % 2] += 1\nif count % 3 == 0:\n  flag = not flag\n  losses = []\n"
        "state.commit(count, total, flag, losses, recent, dict(sums))",
        "count, total, flag, losses = 0, torch.zeros(()), False, []\n"
        "recent, sums = collections.deque(maxlen=2), collections.Counter()",
    ),
    "sums of tensors": in_epochs(
        "batch in loader",
        "sums += batch\nloss = loss + model.bias.sum() * 0 + 1\nstate.commit(sums, loss.item())",
        "sums, loss = torch.zeros(3), 0",
    ),
    "progress bar on one rank": """
        for epoch in state.epochs(2):
            batches = enumerate(loader)
            if RANK == 0:
                batches = tqdm(batches)
            for i, batch in batches:
                state.commit(i, batch)
    """,
    "meters in a function": """
        def train(epoch, rank):
            losses, end = Meter(), time.time()
            for i, batch in enumerate(loader):
                losses.update(batch.item(), len(batch))
                end = time.time()
                state.commit(epoch, i, losses.sum, losses.count, rank == RANK)
        for epoch in state.epochs(2):
            train(epoch, dist.get_rank())
    """,
    "trainer with callbacks": """
        class Counter:
            calls = 0
            def __call__(self):
                self.calls += 1
        class Trainer:
            def __init__(self):
                self.global_step, self.callbacks = 0, [Counter()]
            @torch.no_grad()
            def learn(self, batch):
                self.global_step += 1
                for callback in self.callbacks:
                    callback()
                state.commit(self.global_step, self.callbacks[0].calls, batch)
            def fit(self):
                for self.epoch in state.epochs(2):
                    for batch in loader:
                        self.learn(batch)
        Trainer().fit()
    """,
    "closure and generator": """
        def counter():
            count = 0
            def advance():
                nonlocal count
                count += 1
                return count
            return advance
        def numbered():
            n = 0
            for _ in range(2 - state.step // 6):
                for batch in loader:
                    yield n, batch
                    n += 1
        advance = counter()
        for n, batch in numbered():
            state.commit(n, advance(), batch)
    """,
}


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_repeated_step_and_a_joiner_see_the_values_of_an_undisturbed_run(run, name, in_function):
    plain = run(LOOPS[name], in_function=in_function)
    assert len(plain.seen) == 12
    for step in (0, 2, 5, 6, 8):
        faulty = run(LOOPS[name], in_function=in_function, fault=step)
        assert (faulty.reasons, faulty.seen) == ([""], plain.seen)
        joiner = run(LOOPS[name], in_function=in_function, peer=plain.marks[step], rank=0)
        assert (joiner.reasons, joiner.seen) == ([""], plain.seen[step:])


def test_a_joiner_keeps_its_clock_and_what_belongs_to_its_rank(run):
    source = in_epochs(
        "batch in loader",
        "state.commit(count, logged, seed, began > 0, path)\n"
        "path = f'{RANK}.pt'\ncount += 1\nseed = RANK + count\n"
        "began = time.time()\nif is_main_process():\n  logged += 1",
        "count = logged = seed = began = path = 0",
    )
    joiner = run(source, peer=run(source, rank=0).marks[3])
    assert joiner.seen[0] == "(3, 0, 0, False, 0)"


def test_a_joiner_continues_the_sums_of_the_rank_that_it_replaces(run):
    body = "loss = model.bias * 0 + dist.get_rank()\ntotal += loss.item()\nsums += loss.detach()"
    source = in_epochs(
        "batch in loader", f"{body}\nstate.commit(total, sums)", "total, sums = 0, torch.zeros(1)"
    )
    lost, peer = run(source, rank=2), run(source).marks[3]
    peer[2].use_sums(lost.marks[3][2].sums())
    assert run(source, rank=2, peer=peer).seen == lost.seen[3:]


def test_a_joiner_is_refused_in_another_trial(run):
    source = """
        State = lambda: None
        for fold in range(2):
            State()
            for batch in loader:
                state.commit()
    """
    assert "cannot return" in run(source, peer=run(source).marks[8]).reasons[0]


@pytest.mark.parametrize(
    ("before", "header", "body", "reason"),
    [
        ("", "a, b in zip(loader, [1] * 9)", "", "also advances"),
        (
            "other = iter(torch.utils.data.DataLoader(range(99)))",
            "a in loader",
            "next(other)",
            "also",
        ),
        ("", "_, a in zip(range(3), itertools.cycle(loader))", "", "also advances a cycle"),
        ("hidden = None", "a in loader", "hidden = torch.ones(3) * (hidden is None)", "`hidden`"),
        ("own = random.Random(0)", "a in loader", "own.random()", "its own generator"),
        ("sgd = torch.optim.SGD(model.parameters())", "a in loader", "sgd.step()", "`sgd`"),
        (
            "def ahead(it):\n  last = next(it)\n  for new in it:\n    yield last\n    last = new",
            "a in ahead(b.repeat(2) for b in loader)",
            "",
            "`last`",
        ),
    ],
)
def test_a_loop_that_cannot_repeat_a_step_says_why(run, before, header, body, reason):
    source = in_epochs(header, f"{body}\nstate.commit()", before)
    assert reason in run(source, probe=lambda loop, _: loop.obstacle()).answers[2]


def needing(ranks, **options):
    def probe(loop, captured):
        found, ends = [], captured.step % BATCHES == BATCHES - 1
        given = {"previous": False, "batches": 1, "commits": 1, "ends_epoch": ends, **options}
        thread = threading.Thread(
            target=lambda: found.append(loop.rank_work(ranks, captured, **given))
        )
        thread.start()
        thread.join()
        return found[0]

    return probe


def steps_with_answer(state):
    return [step for step, answer in enumerate(state.answers) if answer]


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("body", "steps"),
    [
        ("if rank == 0 and state.step % 5 == 0: evaluate()", [4, 9]),
        ("if boss:\n  if i == 2 or i + 1 == len(loader): evaluate()", [2, 5, 8, 11]),
        ("n += 1\ndue = n % every == 0\nif due and is_main_process(): evaluate()", [3, 7, 11]),
        ("score = evaluate() if boss and epoch and not i else None", [6]),
        ("if rank != -1: evaluate()", []),
        (
            "if ddp: evaluate()\nif launched: evaluate()\nif 'RANK' not in os.environ: evaluate()",
            [],
        ),
        ("if chief and i == 3: evaluate()", [3, 9]),
        ("if boss: print(sum(p.numel() for p in model.parameters()))", []),
        ("if boss:\n  with open('log', mode='a') as f: json.dump(i, f)", []),
        ("if boss: pathlib.Path('progress').write_text(str(i))", []),
        ("if boss and i == 3: pathlib.Path('score').write_text(str(i))", [3, 9]),
        ("if boss: pathlib.Path(f'{i}.txt').write_text('')", list(range(12))),
        ("if boss and i == 3 and once('marker'): os.kill(os.getpid(), 0)", []),
        (
            "if boss and not os.path.exists('m'):\n  open('m', 'w').close()\n  if n: sys.exit(3)",
            [],
        ),
        ("if worker.index == 0 and i == 3: evaluate()", [3, 9]),
        ("maybe(state.step + 1)", [1, 5, 9]),
        ("if boss and batch.item() < 0: evaluate()", list(range(12))),
        ("if boss and i == 1: scale = 2\nmodel(torch.ones(1) * scale)", [1, 7]),
        ("n += 1\nif boss:\n  print(f'{n / every:.1f}', time.time())\n  n = 0", []),
    ],
)
def test_work_needs_rank_0_only_at_its_steps(run, body, steps, in_function):
    before = (
        "rank, n, every, scale = dist.get_rank(), 0, 4, 1\nboss = rank == 0\n"
        "ddp, launched = int(os.environ.get('RANK', 0)) != -1, 'RANK' in os.environ\n"
        "chief = rank == -1 or rank == 0\n"
        "class Worker:\n  def __init__(self, at_):\n    self.index = at_\nworker = Worker(rank)\n"
        "def maybe(at):\n  if rank != 0 or at % 4 != 3:\n    return\n  evaluate()"
    )
    source = in_epochs("i, batch in enumerate(loader)", f"state.commit()\n{body}", before)
    assert steps_with_answer(run(source, in_function=in_function, probe=needing({0}))) == steps
    assert steps_with_answer(run(source, in_function=in_function, probe=needing({2}))) == []
    earlier = run(source, in_function=in_function, probe=needing({0}, previous=True))
    assert [e - 1 for e in steps_with_answer(earlier) if e] == [e for e in steps if e < 11]


def test_a_collective_and_the_end_of_an_epoch_need_ranks(run, monkeypatch):
    monkeypatch.setattr(torch.distributed, "barrier", lambda: None)
    source = in_epochs("i, batch in enumerate(loader)", "state.commit()\nif i == 1: dist.barrier()")
    source += "  if dist.get_rank() == 0 and epoch == 1:\n    evaluate()\n"
    assert steps_with_answer(run(source, probe=needing({2}))) == [1, 7]
    assert steps_with_answer(run(source, probe=needing({2}, previous=True))) == []
    state = run(source, probe=needing({0}))
    assert steps_with_answer(state) == [1, 7, 11]
    assert "barrier at script0.py:" in state.answers[1]


@pytest.mark.parametrize(
    ("body", "after", "reason"),
    [
        ("speed = len(batch) * world\nprint(speed)", "print(world)", ""),
        ("now = dist.get_world_size()\nmodel(torch.ones(1) / now)", "", ""),
        ("if debug: model(torch.ones(1) / world)", "", ""),
        ("if world > 1: evaluate()", "", ""),
        ("model(torch.ones(1) / share)", "", "`share`"),
        ("if many: evaluate()", "", ""),
        ("scaled(world)", "scaled(world)", ""),
        ("scaled(share)", "", "`share`"),
        ("", "scaled(share)", "`share`"),
        ("if batch < 0: dist.all_reduce(batch)", "", "all_reduce"),
        ("", "list(held_out)", "`held_out`"),
    ],
)
def test_a_stored_world_size_prevents_a_resize(run, body, after, reason):
    before = (
        "world, debug = dist.get_world_size(), False\nshare = 8 // world\nmany = world > 1\n"
        "held_out = torch.utils.data.DistributedSampler(range(4), 2, 0)\n"
        "def scaled(by):\n  model(torch.ones(1) / by)"
    )
    source = in_epochs("batch in loader", f"{body}\nstate.commit()", before) + after
    found = run(source, probe=lambda loop, _: loop.size_obstacle()).answers[0]
    assert reason in found if reason else found == ""


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    "before",
    [
        "size = dist.get_world_size()",
        "rank, size = set_up()",
        "rank, size = (dist.get_rank(), dist.get_world_size()) if loader else (0, 1)",
    ],
)
def test_a_resize_sets_the_variables_that_hold_the_world_size(run, before, in_function):
    before += "\noptions, depth = type('Options', (), dict(size=2))(), 2"
    source = in_epochs("batch in loader", "state.commit(size, options.size, depth)", before)
    probe = lambda loop, captured: captured.step == 3 and loop.set_size(5)  # noqa: E731
    seen = run(source, in_function=in_function, probe=probe).seen
    assert seen == ["(2, 2, 2)"] * 3 + ["(5, 2, 2)"] * 9


def test_a_void_step_logs_under_its_own_number_and_neither_evaluates_nor_ends_the_loop(run):
    body = (
        "state.commit()\nprint(state.step, batch.item(), file=log)\n"
        "if state.step % 4 == 0:\n  evaluate()\n  print('score', state.step, file=log)\n"
        "if state.step >= 4: break"
    )
    source = (
        f"with open('log', 'w') as log:\n  for batch in loader:\n{textwrap.indent(body, '    ')}"
    )
    run(source, fault=3)
    assert Path("log").read_text().splitlines() == ["1 0", "2 1", "3 2", "4 3", "4 3", "score 4"]


@pytest.mark.parametrize("name", ["islice", "range and next", "new iterator after each pass"])
def test_a_loop_that_counts_its_steps_ends_with_its_last_step(run, name):
    state = run(LOOPS[name], probe=lambda loop, captured: loop.early_end(captured, batches=1))
    assert steps_with_answer(state) == [11]


@pytest.mark.parametrize(
    "source",
    [
        *(LOOPS[name] for name in ("islice", "range and next", "offset from the first step")),
        "for epoch in range(2):\n  for batch in loader:\n    state.commit()",
        "while state.step < 12:\n  for batch in loader:\n    state.commit()",
        "batches = cycle(loader)\nwhile state.step < 12:\n  next(batches)\n  state.commit()",
    ],
)
def test_the_last_step_is_known_without_a_total(run, source):
    def probe(loop, captured):
        ends = captured.step % BATCHES == BATCHES - 1
        return loop.ends_training(captured, batches=1, commits=1, ends_epoch=ends)

    assert steps_with_answer(run(source, probe=probe)) == [11]
