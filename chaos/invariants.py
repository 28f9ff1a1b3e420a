"""The invariants of a run. Each check is pure: it reads evidence and yields the violations."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from chaos.inside.counter import STEPS_OF_A_ROUND

Json = dict[str, Any]
Invariant = Literal[
    "lost", "stuck", "run again", "superseded", "counts", "leak", "weights", "samples", "in place"
]
KINDS = ("failures", "disruptions", "resizes")
FINAL = ("Succeeded", "Failed")
_ROUNDING = 1e-9  # one wrong step moves a weight by about 1e-5


class Violation(NamedTuple):
    invariant: Invariant
    text: str


@dataclass(frozen=True)
class Cost:
    """The range that some faults may add to each count, and the minimum for the counts' sum."""

    failures: tuple[int, int] = (0, 0)
    disruptions: tuple[int, int] = (0, 0)
    resizes: tuple[int, int] = (0, 0)
    rounds: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        pairs = (zip(getattr(self, kind), getattr(other, kind), strict=True) for kind in KINDS)
        failures, disruptions, resizes = ((sum(low), sum(high)) for low, high in pairs)
        return Cost(failures, disruptions, resizes, self.rounds + other.rounds)


def of_counts(before: Json, after: Json, cost: Cost) -> Iterator[Violation]:
    """Checks the change in counts between two statuses of a training or ended job."""
    latest = after.get("incident", {}).get("message")
    for kind in KINDS:
        (least, most), rise = getattr(cost, kind), after["counts"][kind] - before["counts"][kind]
        if not least <= rise <= most:
            text = (
                f"{kind} rose by {rise}, but the faults allow {least} to {most}; latest: {latest}"
            )
            yield Violation("counts", text)
    incidents = sum(after["counts"].values())
    if incidents != (ended := after["round"] - (after["phase"] != "Failed")):
        yield Violation("counts", f"{ended} rounds were interrupted, by {incidents} incidents")


def of_outcome(status: Json, backoff_limit: int, *, told_to_finish: bool) -> Iterator[Violation]:
    is_spent = 0 <= backoff_limit < status["counts"]["failures"]
    due = "Failed" if is_spent else "Succeeded" if told_to_finish else "Running"
    if status["phase"] != due:
        text = f"it is {status['phase']} ({status['message']}), and should be {due}"
        yield Violation("run again" if is_spent else "lost", text)


def of_change(before: Json, after: Json) -> Iterator[Violation]:
    """Checks the change between any two observations of a job's status."""
    if before["phase"] in FINAL and any(
        before[k] != after[k] for k in ("phase", "round", "counts")
    ):
        yield Violation("run again", f"after {before['phase']} it is {after['phase']} again")
    if after["round"] < before["round"]:
        yield Violation("superseded", f"round {after['round']} came after round {before['round']}")
    if any(after["counts"][kind] < before["counts"][kind] for kind in KINDS):
        yield Violation("counts", f"the counts fell from {before['counts']} to {after['counts']}")
    old, new = (status.get("progress", {}).get("round", 0) for status in (before, after))
    if new < old:
        yield Violation("superseded", f"the progress of round {new} replaced that of round {old}")


def of_counting(status: Json) -> Iterator[Violation]:
    """Checks that the step of a job of `inside/counter.py` belongs to its round."""
    progress = status.get("progress")
    if progress and progress["step"] // STEPS_OF_A_ROUND != progress["round"]:
        yield Violation(
            "superseded", f"step {progress['step']} counts for round {progress['round']}"
        )


def of_notes(notes: Sequence[Json], last_round: int, ended: float | None) -> Iterator[Violation]:
    """Checks the ranks' notes. `ended` is when the job was first seen ended, with no replica."""
    starts = [note for note in notes if note["kind"] == "start"]
    for (round_, index), times in Counter((n["round"], n["index"]) for n in starts).items():
        if times > 1:
            yield Violation("run again", f"worker-{index} started {times} times in round {round_}")
    for note in starts:
        if note["round"] > last_round or (ended is not None and note["time"] > ended):
            yield Violation("run again", f"a rank started in round {note['round']}, after the end")
    for note in notes:
        if note["kind"] == "conflict":
            text = f"round {note['round']} was given GPU {note['device']}, which was still in use"
            yield Violation("leak", text)
    resumed = {(n["round"], n["resumed"], n["author"]) for n in starts if "resumed" in n}
    for round_, step, author in sorted(resumed):
        for between, went_on_from, _ in sorted(resumed):
            if author < between <= round_ and went_on_from < step:
                text = f"round {round_} resumed at step {step} of round {author}, "
                yield Violation("superseded", text + f"but round {between} had left {went_on_from}")


def of_success(done: Sequence[Json], size: int) -> Iterator[Violation]:
    """Checks that every rank did its work. `done` has the final notes of the last round."""
    if len(done) != size:
        yield Violation(
            "lost", f"it succeeded, but {len(done)} of {size} ranks had done their work"
        )


def of_weights(note: Json, undisturbed: Mapping[int, Sequence[float]]) -> Iterator[Violation]:
    pairs = zip(note["weights"], undisturbed[note["epochs"]], strict=True)
    if errors := [abs(got - due) for got, due in pairs if not abs(got - due) <= _ROUNDING]:
        text = f"after {note['epochs']} epochs, worker-{note['index']} is off by {max(errors):.1e}"
        yield Violation("weights", text)
