"""Whatever ranks print, and whatever patterns users write, nothing raises and nothing stalls."""

import asyncio
import json
import time
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from fuzz.mutation import TEXTS, spoil_text
from fuzz.outputs import ERRORS, STEPS
from fuzz.trials import fuzz, unstalled

from paceline.api.model import load
from paceline.api.monitor import Monitor
from paceline.api.reports import REPORT
from paceline.diagnosis.error_output import dead_rank
from paceline.diagnosis.excerpts import shorten_trace
from paceline.diagnosis.exits import describe, diagnose
from paceline.errors import FieldError
from paceline.protocol.messages import Exit, Report
from paceline.supervisor.output.error_tail import error_tail, stdout_tail
from paceline.supervisor.progress.tracker import ProgressTracker

PIECES = [*TEXTS, "\r", "999999999999999", ",000", "/0", "e999", "-worker-1", "Error", "  "]
PATTERNS = [r"step (?P<step>\d+)/(?P<total>\d+) loss (?P<loss>\S+)", r"(?i)bad (data|file)\b.{0,9}"]
SYNTAX = [
    *"()[]{}|*+?^$.\\-",
    *(r"\w", r"\W", r"\b", r"\1", r"\p{L}", r"\pL", r"\x{10FFFF}", r"\N{", r"\u", "[^a]", "[[a]]"),
    *("(?:", "(?=", "(?<!", "(?P<a>", "(?P<epoch>", "(?i)", "(?x)", "(?a)", "(?u)", "(?L)", "(?#"),
    *(
        "{9}",
        "{99,}",
        "{999}",
        "{0,9999}",
        "{" + "9" * 30 + "}",
        "(.*)*",
        r"(\w+\s?)+$",
        "\0",
        "\ud800",
    ),
]
CATASTROPHIC = [r"^(a+)+$", r"(a|aa)*c", r"(\w*\s?)*;", r"(.*)(.*)(.*)(.*)(.*)(.*)x"]


def encoded(text):
    return text.encode(errors="surrogatepass")


def track(output, pattern=""):
    """What a supervisor tells its controller and its user, about a rank that prints this."""
    sent, warnings = [], []
    link = SimpleNamespace(publish=lambda _, pace: sent.append(pace), is_congested=False)

    async def listen():
        tracker = ProgressTracker(link, warnings.append)
        tracker.on_order({"progress_pattern": pattern})
        tracker.begin(1)
        tracker.on_output("0", "out", encoded(output))
        tracker.end()

    asyncio.run(listen())
    json.dumps(sent, allow_nan=False)
    return sent, warnings


def judge(tail, monitor=None):
    """As the controller would, with a report that holds this."""
    report = REPORT.validate_python(asdict(Report(exits=(Exit(0, 1, 0, tail=tail, printed=tail),))))
    (exit_,), rules = report.exits, monitor.rules if monitor else ()
    dead_rank(exit_)
    found = diagnose(exit_, rules)
    shorten_trace(found.trace)
    assert len(describe(exit_, "worker-0", rules).encode()) < 1000
    return found


def test_step_lines():
    def trial(rng):
        lines = [spoil_text(rng, rng.choice(STEPS), PIECES, 1000) for _ in range(3)]
        sent, _ = track("".join(line + rng.choice("\n\r") for line in rng.choices(lines, k=6)))
        for trace in sent[0]["traces"] if sent else ():
            assert 0 <= trace["count"]["step"] <= (trace["count"]["total"] or 2**53)
        return bool(sent)

    fuzz(300, trial)


def test_tracebacks():
    def trial(rng):
        text = spoil_text(rng, rng.choice(ERRORS), PIECES, 4000)
        stream = SimpleNamespace(tail=encoded(text), output_at=time.time(), error_at=time.time())
        stdout_tail([stream, stream])
        assert judge(rng.choice([text, error_tail([stream])])).cause

    fuzz(300, trial)


def test_patterns():
    def trial(rng):
        pattern = spoil_text(rng, rng.choice(PATTERNS), SYNTAX, 900)
        fields = rng.choice([{"progressPattern": pattern}, {"rules": [{"pattern": pattern}]}])
        try:
            monitor = load(Monitor, fields)
        except FieldError:
            return False
        text = spoil_text(rng, rng.choice([STEPS[0], ERRORS[0]]), PIECES, 4000)
        if monitor.rules:
            judge(text, monitor)
        else:
            track(text + "\n", pattern)
        return True

    fuzz(200, trial)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"rules": [{"pattern": "(?x)a(.{1,99}) {1,99}z"}]}, "flag x"),
        ({"rules": [{"pattern": "a(?ix:(.{1,99})#\n{1,99})z"}]}, "flag x"),
        ({"rules": [{"pattern": "a(.{1,99}[[a])]){1,99}z"}]}, "within another"),
        ({"rules": [{"pattern": "a(.{1,99}[]a[b])]){1,99}z"}]}, "within another"),
        ({"rules": [{"pattern": "a(.{1,999}[[:alpha:])]){1,99}z"}]}, "repeats too much"),
        ({"rules": [{"pattern": "(?i)" + r"\p{Any}" * 140}]}, "repeats too much"),
        ({"progressPattern": "(?i)(a)" + "[\0-\uffff]" * 190}, "ranges of Unicode"),
    ],
)
def test_a_pattern_cannot_hide_its_cost(fields, said):
    with pytest.raises(FieldError, match=said):
        load(Monitor, fields)


@pytest.mark.parametrize("pattern", CATASTROPHIC)
def test_a_pattern_that_backtracks_stalls_neither_controller_nor_supervisor(pattern):
    text = "a" * 900 + "!\n"
    with unstalled():
        monitor = load(Monitor, {"rules": [{"pattern": pattern, "kind": "Mine"}]})
        assert judge(text * 4, monitor).cause == "Exit"
        _, (warning,) = track(text, pattern)
    assert "progressPattern is no longer used: it takes too long" in warning
