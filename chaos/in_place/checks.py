"""The invariants of recovery in place. Each check is pure, and yields the violations."""

import re
from collections.abc import Iterator, Mapping, Sequence

from chaos.invariants import Json, Violation

Values = Mapping[str, Sequence[float]]  # the tensors of one file, by name
_ROUNDING = 1e-9  # one wrong step moves a weight by about 1e-5
_WEIGHTS_CHANGED = "after the optimizer's step had begun"
# The fallbacks that a job cannot avoid, and the features of the scripts that can have them.
_UNAVOIDABLE = {
    "before it had finished its own work": {"evaluates"},
    "the collective in": {"validates"},
    _WEIGHTS_CHANGED: {"validates", "logs-loss-late"},
    "in different epochs": None,  # one rank has finished the epoch's last all-reduce
    "while the ranks were saving": None,  # the last checkpoint
    "training has ended while": None,
    "the training ended while": None,
}


def without_details(reason: str) -> str:
    return re.sub(r"\d+", "N", reason)


def of_fallback(reason: str, features: Sequence[str], faults: int) -> Iterator[Violation]:
    """Checks why a round has restarted. A second fault during a recovery may be a reason."""
    is_unavoidable = any(
        words in reason and (needed is None or needed & set(features))
        for words, needed in _UNAVOIDABLE.items()
    )
    if not reason:
        yield Violation("in place", "the round restarted, and the incident does not say why")
    elif faults == 1 and not is_unavoidable:
        yield Violation("in place", f"a single fault restarted the round: {reason}")


def of_survivors(
    before: Mapping[int, Json], after: Mapping[int, Json], victims: set[int]
) -> Iterator[Violation]:
    """Checks that only the victims have new processes. The records are by rank."""
    for rank in (before.keys() & after.keys()) - victims:
        if any(before[rank][key] != after[rank][key] for key in ("pid", "pids")):
            yield Violation("in place", f"rank {rank} had no fault, but has a new process")


def of_kept_work(
    survivors: Sequence[Json], starts: Sequence[Json], reason: str = ""
) -> Iterator[Violation]:
    """Checks that a new round has begun with every update that all survivors had committed."""
    if _WEIGHTS_CHANGED in reason:  # no survivor holds the last commit any more
        return
    held = min((each["updates"] for each in survivors), default=0)
    if (resumed := min((each["updates"] for each in starts), default=held)) < held:
        yield Violation("lost", f"the survivors had {held} updates, but {resumed} were resumed")


def of_samples(seen: Sequence[float], epochs: int) -> Iterator[Violation]:
    if wrong := [(at, times) for at, times in enumerate(seen) if not abs(times - epochs) < 1e-6]:
        text = f"in {epochs} epochs, sample {wrong[0][0]} was committed {wrong[0][1]:.2f} times"
        yield Violation("samples", f"{text}; {len(wrong)} samples are wrong")


def of_files(
    found: Mapping[str, Values], undisturbed: Mapping[str, Values], *, is_exact: bool
) -> Iterator[Violation]:
    """Compares the files that rank 0 has written. It reports only the first wrong file."""
    if different := found.keys() ^ undisturbed.keys():
        yield Violation("lost", f"only one of the two runs has written {min(different)}")
    for file in (name for name in undisturbed if name in found):
        for name, due in undisturbed[file].items():
            errors = [abs(a - b) for a, b in zip(found[file][name], due, strict=True)]
            if not all(error <= (0 if is_exact else _ROUNDING) for error in errors):
                yield Violation("weights", f"{name} in {file} is off by {max(errors):.1e}")
                return
