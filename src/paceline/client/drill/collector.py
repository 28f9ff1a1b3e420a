"""Collects what a job shows of its state, and compares the rounds on either side of a fault."""

import contextlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable

from paceline.client.drill.losses import Losses, compare_losses
from paceline.client.drill.states import compare_states
from paceline.client.drill.trials import Comparison
from paceline.client.logs import Record
from paceline.json_types import Json
from paceline.supervisor.inside.startup.drill_probe import PREFIX
from paceline.supervisor.progress import parser

_TAIL_LINES, _LINE_BYTES = 10, 1024
_STATUS = ("", "")  # the source of the losses that are reported through `paceline.train`


class Collector:
    def __init__(self, pattern: str | None = None) -> None:
        self.last_lines: deque[str] = deque(maxlen=_TAIL_LINES)  # of the script's own
        self._pattern = re.compile(pattern) if pattern else None
        # By role, rank and optimizer, and then by round and process.
        self._steps: dict[tuple[str, int, str], dict[tuple[int, str], list[Json]]] = {}
        # By replica and rank, and then by round.
        self._losses: dict[tuple[str, str], dict[int, Losses]] = defaultdict(dict)

    def read(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.text.startswith(PREFIX.encode()):
                self._read_probe(record)
            elif record.text.strip():
                self.last_lines.append(record.text[-200:].decode(errors="replace"))
                for line in record.text[-_LINE_BYTES:].decode(errors="replace").split("\r"):
                    self._read_loss(record, line)

    def note(self, progress: Json) -> None:
        if isinstance(loss := progress.get("metrics", {}).get("loss"), float):
            losses = self._losses[_STATUS].setdefault(progress["round"], {})
            # A metric stays in the status while the steps go on.
            if loss not in list(losses.values())[-1:]:
                losses[0, progress["step"]] = loss

    def steps_in(self, round_: int) -> int | None:
        """How many steps of an optimizer have been seen. None if the job shows none."""
        processes = [(key, seen) for each in self._steps.values() for key, seen in each.items()]
        return max((len(seen) * (key[0] == round_) for key, seen in processes), default=None)

    def compare(self, round_: int) -> Comparison:
        """The start of this round with what came before."""
        found = [self._compare_states(processes, round_) for processes in self._steps.values()]
        if not any(each.compared or each.lost for each in found):
            printed = [rounds for key, rounds in self._losses.items() if key != _STATUS]
            sources = [each for each in printed if round_ in each] or [self._losses[_STATUS]]
            found = [_compare_losses(sources[0], round_)]
        return max(found, key=lambda each: (bool(each.lost), len(each.compared)))

    def _read_probe(self, record: Record) -> None:
        with contextlib.suppress(ValueError, KeyError):  # a kill may have cut the line
            step = json.loads(record.text[len(PREFIX) :])
            processes = self._steps.setdefault((record.role, step["rank"], step["optimizer"]), {})
            processes.setdefault((record.round, step["life"]), []).append(step)

    def _read_loss(self, record: Record, line: str) -> None:
        reading = (
            parser.read_with_pattern(self._pattern, line) if self._pattern else parser.read(line)
        )
        if reading and reading.step is not None and "loss" in reading.metrics:
            losses = self._losses[record.replica, record.source].setdefault(record.round, {})
            losses[reading.epoch or 0, reading.step] = reading.metrics["loss"]

    @staticmethod
    def _compare_states(processes: dict[tuple[int, str], list[Json]], round_: int) -> Comparison:
        history: list[Json] = []  # the steps that the latest weights have come through
        for (number, _), new in sorted(processes.items(), key=lambda each: each[0][0]):
            comparison, kept = compare_states(history, new) if history else (Comparison(), 0)
            if number == round_:
                return comparison
            history = history[:kept] + new
        return Comparison()


def _compare_losses(rounds: dict[int, Losses], round_: int) -> Comparison:
    earlier: Losses = {}
    for number in sorted(each for each in rounds if each < round_):
        earlier |= rounds[number]
    return compare_losses(earlier, rounds.get(round_, {}))
