"""Prometheus's text format.

Its client library is not used: a controller counts from its first moment, when a command may be
waiting for it, and that import brings an HTTP server along. The tests parse with that library.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Literal

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
Labels = Mapping[str, str]
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def lines(self, name: str, labels: Labels) -> Iterator[str]:
        bounds = [*(repr(float(bound)) for bound in self._bounds), "+Inf"]
        for bound, count in zip(bounds, accumulate(self._counts), strict=True):
            yield _line(f"{name}_bucket", {**labels, "le": bound}, count)
        yield _line(f"{name}_sum", labels, self._sum)
        yield _line(f"{name}_count", labels, sum(self._counts))


def family(
    name: str,
    kind: Literal["counter", "gauge", "histogram"],
    meaning: str,
    series: Iterable[tuple[Labels, float | Histogram]],
) -> str:
    name = f"paceline_{name}"
    lines = [f"# HELP {name} {meaning}\n", f"# TYPE {name} {kind}\n"]
    for labels, value in series:
        if isinstance(value, Histogram):
            lines += value.lines(name, labels)
        else:
            lines.append(_line(name, labels, value))
    return "".join(lines)


def _line(name: str, labels: Labels, value: float) -> str:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value!r}\n" if pairs else f"{name} {value!r}\n"
