"""Runs generated scripts warm and cold, round by round, and prints each difference.

Usage: python tests/warm_cold/compare.py FIRST_SEED COUNT

PACELINE_TEST_PYTHON may name another interpreter for the scripts.

It drives the supervisor's own warm slot, with real processes. It must be a process of its own,
because it adopts the warm parents' forks as a supervisor does.
"""

import asyncio
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from generate import Case, Round, generate

from paceline.protocol.commands.python import PythonCommand
from paceline.supervisor.process.children import Children, Streams
from paceline.supervisor.warm.slot import WarmSlot

PYTHON = (os.environ.get("PACELINE_TEST_PYTHON", sys._base_executable), "-S", "-B")
MAX_ATTEMPTS = 8


class Side:
    """The warm or the cold half of a comparison, with its own copy of all files."""

    def __init__(self, folder: Path, children: Children, *, warm: bool) -> None:
        self.folder, self.children = folder, children
        self.said: list[str] = []
        self.discarded = 0
        work, volatile = str(folder / "work"), ["PACELINE_ROUND"]
        self.slot = WarmSlot(children, self, work, volatile, lambda: None) if warm else None

    def note_once(self, text: str) -> None:
        self.said.append(text)

    @contextlib.contextmanager
    def open(self, _sink=None):
        with open(os.devnull) as nothing, (self.folder / "output").open("a") as output:
            yield Streams(nothing.fileno(), output.fileno(), output.fileno()), None, None

    async def play(self, number: int, round_: Round):
        """What the script saw, what must never repeat, what was warm, and what it wrote."""
        for name, content in round_.writes.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(content)
        configs = {path: path.read_text() for path in self.folder.glob("*/lib.cfg")}
        for _ in range(MAX_ATTEMPTS):
            for name in ("ledger", "result"):
                (self.folder / name).write_text("")
            code, discarded = await self._run(number, round_)
            if not discarded:
                break
            # The job would go on in a new round, as after any disruption.
            self.discarded += 1
            for path, content in configs.items():
                if path.read_text() != content:
                    path.write_text(content)
        assert code == 0, (self.folder / "output").read_text()
        return *json.loads((self.folder / "result").read_text()), (
            self.folder / "ledger"
        ).read_text()

    async def _run(self, number: int, round_: Round) -> tuple[int, bool]:
        env = {name.upper(): str(self.folder / name) for name in ("scratch", "ledger", "result")}
        env |= {"PYTHONPATH": str(self.folder / "site-packages"), "PACELINE_ROUND": str(number)}
        env |= {"OUTER": round_.outer} if round_.outer else {}
        stale = []
        if self.slot:
            command = PythonCommand(PYTHON, "script", "train.py", round_.arguments)
            await self.slot.prepare(command, env)
        with self.open() as (streams, _, _):
            child = self.slot and self.slot.launch(env, streams, lambda: stale.append(True))
            words = [*PYTHON, "train.py", *round_.arguments]
            child = child or self.children.spawn(words, env, str(self.folder / "work"), streams)
        code = await child.ended
        child.kill_group()
        for _ in range(20):  # turns of the loop, in which the slot reads the rank's last messages
            await asyncio.sleep(0)
        return code, bool(stale)


async def compare(case: Case, folder: Path, children: Children, totals: Counter) -> list[str]:
    warm, cold = (
        Side(folder / "warm", children, warm=True),
        Side(folder / "cold", children, warm=False),
    )
    problems, new = [], []
    for number, round_ in enumerate(case.rounds, 1):
        ours, theirs = await asyncio.gather(warm.play(number, round_), cold.play(number, round_))
        for what, at in (("saw", 0), ("wrote", 3)):
            if ours[at] != theirs[at]:
                lines = (f"round {number}:", f"warm {what} {ours[at]}", f"cold {what} {theirs[at]}")
                problems = problems or list(lines)
        new += ours[1]
        totals.update(rounds=1, warm=bool(ours[2]))
    warm.slot.close()
    totals.update(discarded=warm.discarded)
    problems += [f"{value} repeats" for value, count in Counter(new).items() if count > 1]
    return [*problems, *warm.said] if problems else []


async def main(first: int, count: int) -> int:
    children, totals = Children(lambda: 0), Counter(different=0)
    for seed in range(first, first + count):
        folder = Path(tempfile.mkdtemp(prefix=f"warm-cold-{seed}-"))
        if problems := await compare(generate(seed), folder, children, totals):
            totals.update(different=1)
            print(f"seed {seed}, kept in {folder}:", *problems, sep="\n  ", flush=True)
        else:
            shutil.rmtree(folder)
    await children.kill_all()
    print(json.dumps(totals))
    return bool(totals["different"])


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*map(int, sys.argv[1:]))))
