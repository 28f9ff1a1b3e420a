"""A burst of jobs on one machine: what the scheduler is shown of it, and how it is paced."""

from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.api.plan import RolePlan
from paceline.backends.standalone import start_throttle
from paceline.scheduling.lines import Lines
from paceline.scheduling.model import Capacity, Claim, Queue, Quota, Settings, Site
from paceline.scheduling.scheduler import schedule


def claim(number, cpu=1, **fields):
    roles = {"worker": RolePlan(1, 1, resources={"cpu": Decimal(cpu)} if cpu else {})}
    return Claim(f"job-{number}", f"job-{number}", roles, created=number, **fields)


def site_with(cpu, **queues):
    return Site(Capacity({"cpu": Decimal(cpu)}), queues=queues)


def serve(lines, site, now=0):
    """Returns the claims of the last pass, and the keys of those that may have news."""
    shown = []

    def one_pass(claims):
        shown[:] = claims
        return schedule(claims, site, Settings(), now)

    return shown, lines.serve(site, one_pass)


def lines_of(claims):
    lines = Lines()
    for each in claims:
        lines.put(each)
    return lines


@settings(max_examples=40)
@given(
    kinds=st.lists(
        st.tuples(st.integers(1, 3), st.integers(0, 1), st.sampled_from("ab"), st.integers(1, 15)),
        min_size=1,
        max_size=5,
    ),
    cpu=st.integers(1, 30),
    strict=st.none() | st.booleans(),
    now=st.sampled_from([0, 10**6]),
)
def test_the_fronts_of_the_lines_fare_as_in_a_pass_over_all(kinds, cpu, strict, now):
    queue = Queue([{"": {"cpu": Quota(Decimal(cpu // 2))}}], cohort="all", strict=bool(strict))
    site = site_with(cpu) if strict is None else site_with(cpu, a=queue, b=queue)
    wishes = [kind for *kind, count in kinds for _ in range(count)]
    coming = [claim(n, cpu, priority=p, queue=q) for n, (cpu, p, q) in enumerate(wishes)]
    lines = Lines()
    for step in range(6):
        for each in coming[step::3] if step < 3 else ():
            lines.put(each)
        claims = list(lines)
        whole = schedule(claims, site, Settings(), now).grants
        serve(lines, site, now)
        assert {c.key: lines.grant(c.key).sizes for c in claims} == {
            key: grant.sizes for key, grant in whole.items()
        }
        for each in claims:
            lines.put(replace(each, grant=lines.grant(each.key)))
        for each in [each for each in claims if each.grant.sizes][:2]:
            lines.remove(each.key)


def test_a_line_that_moves_concerns_only_its_front():
    lines, site = lines_of(claim(n, cpu=n % 2) for n in range(1000)), site_with(2)
    serve(lines, site)
    assert "0 free (in use by job-1, job-3)" in lines.grant("job-5").shortfall
    last = lines.grant("job-999")
    assert (last.reason, last.sizes) == ("WaitingInLine", {})
    lines.remove("job-1")
    shown, concerned = serve(lines, site)
    assert len(shown) <= len(concerned) < 20
    assert lines.grant("job-5").sizes
    assert lines.grant("job-999") == last


def test_a_whole_line_is_told_when_it_cannot_move_and_when_it_can_again():
    lines = lines_of(claim(n, cpu=4) for n in range(50))
    assert "job-49" in serve(lines, site_with(2))[1]
    assert lines.grant("job-49").reason == "NeverFits"
    assert "job-49" in serve(lines, site_with(4))[1]
    assert lines.grant("job-49").reason == "WaitingInLine"


@pytest.fixture
def burst(monkeypatch):
    monkeypatch.setattr(start_throttle, "_memory_is_short", lambda: False)
    return [f"job-{n}" for n in range(start_throttle.AT_ONCE + 2)]


def test_a_turn_to_start_goes_to_the_next_when_a_job_runs_or_dawdles(burst, monkeypatch):
    starting = set(burst)
    pacer = start_throttle.Pacer(starting.__contains__)
    for _ in range(2):  # as when the grants could not be stored
        assert list(pacer.hold_back(burst, 0)) == burst[-2:]
    starting.remove(burst[0])
    assert list(pacer.hold_back(burst[-2:], start_throttle.AT_ONCE)) == burst[-1:]
    monkeypatch.setattr(start_throttle, "_PATIENCE_SECONDS", 0)
    assert pacer.hold_back(burst[-1:], start_throttle.AT_ONCE) == {}


def test_a_lack_of_memory_holds_jobs_back_only_while_many_run(burst, monkeypatch):
    monkeypatch.setattr(start_throttle, "_memory_is_short", lambda: True)
    pacer = start_throttle.Pacer(lambda _: False)
    assert "waits for memory" in pacer.hold_back(["one"], start_throttle.AT_ONCE)["one"].shortfall
    assert pacer.hold_back(["one"], start_throttle.AT_ONCE - 1) == {}
