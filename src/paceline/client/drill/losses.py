"""Compares a script's losses before and after a restart, if its state cannot be seen. Pure."""

import math
from itertools import pairwise
from statistics import median

from paceline.client.drill.trials import Comparison

Losses = dict[tuple[int, int], float]  # by epoch and step

_RECENT, _LEAST = 10, 3
_NOISES = 3  # by how many times its usual change a loss must have jumped
_LOST_SHARE = 1 / 4  # and by what share of all that training had gained
_DIGITS, _DRIFT = 4, 1e-2


def compare_losses(earlier: Losses, new: Losses) -> Comparison:
    if len(earlier) < _LEAST or len(new) < 2:
        return Comparison()
    repeated = [(earlier[key], new[key]) for key in sorted(new) if key in earlier]
    if repeated and all(math.isclose(*pair, rel_tol=1e-4) for pair in repeated):
        return Comparison(("loss",))
    history = [earlier[key] for key in sorted(earlier)]
    after = [new[key] for key in sorted(new)][:_LEAST]
    if after == history[: len(after)] and len(set(after)) > 1:
        return Comparison(lost=f"its losses are those of its first steps again, from {after[0]:g}")
    recent = [earlier[key] for key in sorted(earlier) if key <= min(new)][-_RECENT:]
    if len(recent) < _LEAST:
        return Comparison()
    level = median(recent[-_LEAST:])
    noise = max(abs(later - loss) for loss, later in pairwise(recent[len(recent) // 3 :]))
    jump = max(_NOISES * noise, _LOST_SHARE * (history[0] - level))
    if history[0] - level > jump and after[0] - level > jump and after[1] - level > jump / 2:
        return Comparison(lost=f"its loss went back from {level:g} to {after[0]:g}")
    if len(repeated) > 1 and _is_same(*repeated[0]):
        then, now = repeated[1]
        if not math.isclose(then, now, rel_tol=_DRIFT):
            doubt = (
                f"the first repeated step has the same loss, but the next has {now:g} in place of "
                f"{then:g}; it may have lost the state of its optimizer or of a random generator"
            )
            return Comparison(("loss",), doubt=doubt)
    return Comparison(("loss",))


def _is_same(loss: float, other: float) -> bool:
    """Returns whether the losses are equal in too many digits for that to be chance."""
    return loss == other and float(f"{loss:.{_DIGITS - 1}g}") != loss
