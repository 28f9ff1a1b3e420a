"""Draws replays as one SVG: a row of three charts for each workload, and a line for each policy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from itertools import pairwise

from paceline.simulation.metrics import Trial, completions
from paceline.simulation.replay import Result, Sample

Point = tuple[float, float]
Ticks = list[tuple[float, str]]  # the first and the last are the ends of the axis

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_WIDTH, _HEIGHT, _ACROSS, _DOWN, _LEFT, _TOP = 300, 170, 365, 265, 55, 95
_BINS = 100
_SPANS = {"1s": 1, "10s": 10, "1m": 60, "10m": 600, "1h": 3600, "6h": 21600, "2d": 172800}


def draw(trials: Sequence[Trial]) -> str:
    parts = []
    for n, (name, colour) in enumerate(zip(trials[0][1], _COLOURS, strict=False)):
        x = _LEFT + 130 * n
        parts += [
            f'<path d="M{x} 20h24" stroke="{colour}" stroke-width="4"/>',
            _text(x + 30, 24, name),
        ]
    for row, (workload, results) in enumerate(trials):
        top = _TOP + row * _DOWN
        parts.append(_text(_LEFT, top - 34, workload.name, 'font-weight="bold" font-size="14"'))
        for column, chart in enumerate(_charts(workload.resource, results)):
            parts.append(f'<g transform="translate({_LEFT + column * _ACROSS} {top})">{chart}</g>')
    width, height = 3 * _ACROSS + 20, _TOP + len(trials) * _DOWN - 55
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _charts(resource: str, results: Mapping[str, Result]) -> Iterator[str]:
    percent: Ticks = [(n / 4, f"{25 * n}%") for n in range(5)]
    finished = [_finished(result) for result in results.values()]
    if logs := [x for line in finished for x, _ in line]:
        yield _chart("Jobs finished within", finished, _log_ticks(min(logs), max(logs)), percent)
    end = max(result.end for result in results.values()) or 1
    unit, size = next(each for each in [("h", 3600), ("m", 60), ("s", 0)] if end >= 5 * each[1])
    times = [(at * (size or 1), f"{label}{unit}") for at, label in _ticks(end / (size or 1))]
    use = [_binned(result, end, lambda sample: sample.use) for result in results.values()]
    yield _chart(f"Use of {resource}", use, times, percent)
    waiting = [_binned(result, end, lambda sample: sample.waiting) for result in results.values()]
    most = max(y for line in waiting for _, y in line)
    yield _chart("Jobs that wait", waiting, times, _ticks(max(most, 4)))


def _finished(result: Result) -> list[Point]:
    times, count = completions(result), len(result.runs)
    return [(math.log(max(at, 1)), (n + up) / count) for n, at in enumerate(times) for up in (0, 1)]


def _binned(result: Result, end: float, value: Callable[[Sample], float]) -> list[Point]:
    """Returns means over equal intervals, because thousands of short dips would hide the lines."""
    width, sums = end / _BINS, [0.0] * _BINS
    spans = pairwise([*(sample.time for sample in result.samples), result.end])
    for sample, (start, stop) in zip(result.samples, spans, strict=True):
        for n in range(int(start / width), min(int(stop / width) + 1, _BINS)):
            sums[n] += value(sample) * max(min(stop, (n + 1) * width) - max(start, n * width), 0)
    return [((n + 0.5) * width, total / width) for n, total in enumerate(sums)]


def _ticks(most: float) -> Ticks:
    power = 10 ** math.floor(math.log10(most / 6))
    step = next(n * power for n in (1, 2, 5, 10) if n * power * 6 >= most * 0.999)
    return [(n * step, f"{n * step:g}") for n in range(math.ceil(most / step - 1e-9) + 1)]


def _log_ticks(low: float, high: float) -> Ticks:
    low, high = low - 0.2, high + 0.2
    marks = [(math.log(seconds), label) for label, seconds in _SPANS.items()]
    inside = [mark for mark in marks if low < mark[0] < high]
    if len(inside) < 2:
        return [(x, f"{math.exp(x):.0f}s") for x in (low, (low + high) / 2, high)]
    return [(low, ""), *inside, (high, "")]


def _chart(title: str, lines: Sequence[Sequence[Point]], xs: Ticks, ys: Ticks) -> str:
    def place(x: float, y: float) -> Point:
        across = (x - xs[0][0]) / (xs[-1][0] - xs[0][0])
        return round(_WIDTH * across, 1), round(_HEIGHT * (1 - y / ys[-1][0]), 1)

    parts = [_text(0, -12, title)]
    for value, label in xs:
        x, _ = place(value, 0)
        parts.append(f'<path d="M{x} 0v{_HEIGHT}" stroke="#e4e4e4"/>')
        parts.append(_text(x, _HEIGHT + 17, label, 'text-anchor="middle" fill="#555"'))
    for value, label in ys:
        _, y = place(0, value)
        parts.append(f'<path d="M0 {y}h{_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(_text(-6, y + 4, label, 'text-anchor="end" fill="#555"'))
    # The first policy is drawn last, and so lies on top.
    for line, colour in reversed(list(zip(lines, _COLOURS, strict=False))):
        points = " ".join("{},{}".format(*place(*point)) for point in line)
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.8"/>'
        )
    return "\n".join(parts)


def _text(x: float, y: float, text: str, more: str = "") -> str:
    # XML has no way to write a control character.
    shown = "".join(each if each.isprintable() else " " for each in text)
    return f'<text x="{x}" y="{y}" {more}>{escape(shown)}</text>'
