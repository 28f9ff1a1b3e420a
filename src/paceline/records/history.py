"""Builds a job's history from its statuses, and splits its time by activity.

All times come from the status, and applying a status twice changes nothing. So a restarted
controller, or a command that reads an old record, catches up by applying the latest status.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from paceline.api.history import Activity, Event, History, Membership, Pause, Round, Sample, Span
from paceline.api.status import Group, Phase, Progress, Status, to_ranges
from paceline.diagnosis.causes import HANG

MAX_SPANS, MAX_ROUNDS, MAX_INCIDENTS, MAX_SAMPLES = 300, 100, 100, 256
_MESSAGE_CHARACTERS = 300
_SAMPLED_METRICS = 3
_RATE_MEMORY_SECONDS = 180  # for so long, a pause lowers the average rate
_ACTIVITIES: dict[Phase, Activity] = {
    Phase.QUEUED: "queueing",
    Phase.SUSPENDED: "suspended",
    Phase.STARTING: "starting",
    Phase.RUNNING: "training",
    Phase.RESTARTING: "recovering",
    Phase.SCALING: "recovering",
}


def update_history(history: History | None, status: Status) -> History:
    """Applies a decided status, which must not be older than the last status applied."""
    history = history or _begin(status)
    history = _with_span(history, status)
    history = _with_rounds(history, status)
    history = _with_incident(history, status)
    history = _with_membership(history, status)
    if status.progress:
        history = _with_progress(history, status.progress)
    return _capped(_with_wait(history, status))


def _changed(status: Status) -> float:
    """Returns when the job entered its phase. Every change of phase changes a condition."""
    times = (c.last_transition_time for c in status.conditions if c.type in (*Phase, "Admitted"))
    return status.completion_time or max(times, default=0)


def _begin(status: Status) -> History:
    """Starts a history. The job may be older, so only what the status proves is recorded."""
    since, started = _changed(status), status.start_time
    if status.round > 1 or status.incident:
        return History(since, "unrecorded", (Span(since, "unrecorded"),))
    if started is None:
        return History(since, "queueing", (Span(since, "queueing"),))
    ran = status.round and status.final
    return History(started, "queueing", (Span(started, "unrecorded" if ran else "starting"),))


def _with_span(history: History, status: Status) -> History:
    last = history.spans[-1]
    since = max(_changed(status), last.since)  # a clock may be set back
    if status.final:
        return replace(history, end=since)
    activity = "training" if status.reason == "Finishing" else _ACTIVITIES[status.phase]
    span = Span(since, activity, status.round if activity == "training" else 0)
    if (span.activity, span.round) == (last.activity, last.round):
        return history
    kept = history.spans[:-1] if since == last.since else history.spans
    return replace(history, spans=(*kept, span))


def _with_rounds(history: History, status: Status) -> History:
    rounds, group = history.rounds, status.group
    if rounds and rounds[-1].end is None and not (group and status.round == rounds[-1].number):
        rounds = (*rounds[:-1], _closed(history, rounds[-1], status))
    if group and not (rounds and rounds[-1].number >= status.round):
        roles = [role for role, _ in group.slots]
        sizes = {role: roles.count(role) for role in group.members}
        rounds = (*rounds, Round(status.round, group.since, sizes))
    if group:
        rounds = (*rounds[:-1], replace(rounds[-1], silent_since=_silence(rounds[-1], group)))
    return replace(history, rounds=rounds)


def _silence(round_: Round, group: Group) -> float | None:
    """Returns when a hang began. A suspected hang counts only if the round never recovers."""
    if not (ending := group.ending):
        return group.suspected_hang.time if group.suspected_hang else None
    if ending.reason == HANG and round_.silent_since is None:
        return _before_timeout(ending.since, ending.message)
    return round_.silent_since


def _before_timeout(noticed: float, message: str) -> float:
    """Subtracts the timeout that the message names, since the spec may have changed."""
    found = re.search(r"TimeoutSeconds \((\d{1,10})\)", message)
    return noticed - (int(found[1]) if found else 0)


def _closed(history: History, round_: Round, status: Status) -> Round:
    incident = status.incident
    if status.phase is Phase.SUCCEEDED and status.round == round_.number:
        incident = None
    has_ended_it = incident and (incident.fallback or _has_new_incident(history, status))
    if not (incident and incident.round == round_.number and has_ended_it):
        end = status.group.since if status.group else _changed(status)
        reason = status.reason if status.final and status.round == round_.number else ""
        silent_since = None if status.phase is Phase.SUCCEEDED else round_.silent_since
        return replace(round_, end=max(end, round_.start), reason=reason, silent_since=silent_since)
    if round_.silent_since is None and HANG in (incident.reason, incident.cause):
        round_ = replace(round_, silent_since=_before_timeout(incident.time, incident.message))
    return replace(
        round_,
        end=max(incident.time, round_.start),
        reason=incident.reason,
        broke=incident.kind == "failure" or incident.role is not None,
    )


def _has_new_incident(history: History, status: Status) -> bool:
    return not history.incidents or history.incidents[-1].number < _number(status)


def _number(status: Status) -> int:
    return status.counts.failures + status.counts.disruptions + status.counts.resizes


def _with_incident(history: History, status: Status) -> History:
    if not (it := status.incident):
        return history
    if not _has_new_incident(history, status):
        *earlier, last = history.incidents
        if it.fallback and not last.fallback:  # the recovery in place has failed since
            why = it.fallback[:_MESSAGE_CHARACTERS]
            last = replace(last, in_round=None, in_place=None, pause=None, fallback=why)
        return replace(history, incidents=(*earlier, last))
    what = it.kind, it.reason, it.message[:_MESSAGE_CHARACTERS], it.cause or None
    event = Event(_number(status), it.time, it.round, *what, it.role, it.index, it.rank)
    event = replace(event, fallback=it.fallback and it.fallback[:_MESSAGE_CHARACTERS])
    if history.rounds and (round_ := history.rounds[-1]).number == it.round and not round_.end:
        pause = _begin_pause(history, round_)
        event = replace(event, in_round=True, in_place=it.in_place, pause=pause)
    return replace(history, incidents=(*history.incidents, event))


def _begin_pause(history: History, round_: Round) -> Pause | None:
    """Returns no pause without a step to measure from, or if the training is paused already."""
    if round_.last_step is None or round_.last_time is None or not history.rate:
        return None
    if any(_is_paused(each, round_.number) for each in history.incidents):
        return None
    rate, last = history.rate, history.incidents[-1] if history.incidents else None
    if last and last.pause and last.round == round_.number and last.kind != "resize":
        ended = last.pause.since + (last.pause.seconds or 0)
        if round_.last_time < ended + _RATE_MEMORY_SECONDS:
            rate = max(rate, last.pause.rate)
    return Pause(round_.last_step, round_.last_time, rate)


def _with_wait(history: History, status: Status) -> History:
    """Resumes an incident's pause if the survivors have made steps, and now wait for a rank."""
    in_place = status.group.in_place if status.group else None
    if not (in_place and in_place.waiting_since and history.incidents):
        return history
    *earlier, last = history.incidents
    step, time = history.rounds[-1].last_step, history.rounds[-1].last_time
    if not last.pause or last.pause.seconds is None or last.round != status.round:
        return history
    if step is None or time is None or time > in_place.waiting_since:
        return history
    # An incident has one pause, so the seconds that it has cost already come just before the wait.
    pause = Pause(step, time - last.pause.seconds, last.pause.rate)
    return replace(history, incidents=(*earlier, replace(last, pause=pause)))


def _is_paused(event: Event, round_: int) -> bool:
    return bool(event.pause and event.pause.seconds is None and event.round == round_)


def _measured(event: Event, progress: Progress) -> Event:
    """Ends a pause at the first later step. It has lasted for the time that no step explains."""
    if not (pause := event.pause) or progress.step <= pause.step:
        return event
    if progress.time <= event.time:  # that step was reported late
        return replace(event, pause=replace(pause, step=progress.step, since=progress.time))
    seconds = progress.time - pause.since - (progress.step - pause.step) / pause.rate
    return replace(event, pause=replace(pause, seconds=round(max(seconds, 0), 3)))


def _with_membership(history: History, status: Status) -> History:
    if not (group := status.group):
        return history
    members, since = to_ranges(group.present - group.held), group.since
    if history.memberships and (last := history.memberships[-1]).round >= status.round:
        if last.members == members:
            return history
        incident = status.incident.time if status.incident else 0
        since = max(last.since, incident, *(attempt.since for attempt in group.attempts.values()))
    membership = Membership(since, status.round, members)
    return replace(history, memberships=(*history.memberships, membership)[-MAX_SPANS:])


def _with_progress(history: History, progress: Progress) -> History:
    rounds = tuple(
        _stepped(each, progress) if each.number == progress.round else each
        for each in history.rounds
    )
    samples, last = history.samples, history.samples[-1] if history.samples else None
    if (
        not last
        or last.round < progress.round
        or progress.time >= last.time + history.sample_seconds
    ):
        metrics = dict(list(progress.metrics.items())[:_SAMPLED_METRICS])
        where = progress.time, progress.round, progress.step, progress.replicas
        samples = (*samples, Sample(*where, progress.rate, metrics))
    incidents = tuple(
        _measured(each, progress) if _is_paused(each, progress.round) else each
        for each in history.incidents
    )
    rate = progress.rate or history.rate
    return replace(history, rounds=rounds, incidents=incidents, samples=samples, rate=rate)


def _stepped(round_: Round, progress: Progress) -> Round:
    earlier = progress.earlier_step
    if earlier and progress.total and earlier > progress.total:
        earlier = None  # that was a count of something else
    step, time, caught_up = round_.last_step, round_.last_time, round_.caught_up
    if round_.first_time != progress.first_time or step is None or time is None:
        step, time, caught_up = progress.first_step, progress.first_time, None
    if caught_up is None and earlier is not None and step < earlier <= progress.step:
        caught_up = round(
            time + (progress.time - time) * (earlier - step) / (progress.step - step), 3
        )
    if (start_over := progress.started_over) and start_over.round == round_.number:
        round_ = replace(round_, started_over_from=start_over.previous_step)
    return replace(
        round_,
        first_step=progress.first_step,
        first_time=progress.first_time,
        last_step=progress.step,
        last_time=progress.time,
        stride=progress.stride,
        resumed_step=progress.resumed_step,
        earlier_step=earlier,
        caught_up=caught_up,
    )


def _capped(history: History) -> History:
    """Limits the size of the history. The time of dropped spans stays in the totals."""
    spans, rounds = history.spans, history.rounds[-MAX_ROUNDS:]
    orphans = (
        at for at, span in enumerate(spans[:-1], 1) if rounds and 0 < span.round < rounds[0].number
    )
    if (cut := max(len(spans) - MAX_SPANS, *orphans, 0)) > 0:
        totals = add_up(history.totals, intervals(history, spans[:cut], spans[cut].since))
        history = replace(history, totals=totals, spans=spans[cut:])
    if len(samples := history.samples) > MAX_SAMPLES:
        # Evenly in time, so that the whole run stays in view. The first and the last are kept.
        apart = max(2 * (samples[-1].time - samples[0].time) / MAX_SAMPLES, 1)
        history = replace(history, samples=samples[::2], sample_seconds=apart)
    capped = replace(history, rounds=rounds, incidents=history.incidents[-MAX_INCIDENTS:])
    if any(each.pause for each in history.incidents[:-MAX_INCIDENTS]):
        # The pauses of dropped incidents now look like training, which the totals must correct.
        until = max(history.incidents[-1].time, history.spans[-1].since)
        was, now = (add_up({}, intervals(h, h.spans, until)) for h in (history, capped))
        totals = {k: history.totals.get(k, 0) + was.get(k, 0) - now.get(k, 0) for k in was | now}
        capped = replace(capped, totals=history.totals | totals)
    return capped


@dataclass(frozen=True)
class Interval:
    start: float
    end: float
    activity: Activity
    round: int


def intervals(history: History, spans: Iterable[Span], until: float) -> Iterator[Interval]:
    """Splits spans into intervals of one activity. There are no gaps and no empty intervals."""
    rounds = {each.number: each for each in history.rounds}
    listed = list(spans)
    for span, end in zip(listed, [*(each.since for each in listed[1:]), until], strict=True):
        round_ = rounds.get(span.round) if span.activity == "training" else None
        marks = _marks(round_, history) if round_ else [(-math.inf, span.activity)]
        found = []
        for since, activity in reversed(marks):  # a later mark overrules an earlier one
            if (start := max(since, span.since)) < end:
                found.append(Interval(start, end, activity, span.round))
                end = start
        yield from reversed(found)


def add_up(totals: dict[Activity, float], more: Iterable[Interval]) -> dict[Activity, float]:
    totals = dict(totals)
    for each in more:
        totals[each.activity] = totals.get(each.activity, 0) + each.end - each.start
    return totals


def _marks(round_: Round, history: History) -> list[tuple[float, Activity]]:
    """Returns the start of each activity of a round's ranks."""
    marks: list[tuple[float, Activity]] = [(-math.inf, "training")]
    if (usual_rate := history.rate) and round_.first_step is not None:
        return [(-math.inf, round_.opening), *_by_steps(round_, usual_rate, history.incidents)]
    if usual_rate and (round_.end is None or round_.reason not in ("", "Completed")):
        marks = [(-math.inf, round_.opening)]  # it has made no step
    if round_.silent_since is not None:
        marks.append((round_.silent_since, "hanging"))
    return marks


def _by_steps(
    round_: Round, usual_rate: float, incidents: Iterable[Event]
) -> Iterator[tuple[float, Activity]]:
    first, began = round_.first_step, round_.first_time
    last, ended = round_.last_step, round_.last_time
    assert first is not None and began is not None and last is not None and ended is not None
    rate = (last - first) / (ended - began) if last > first and ended > began else usual_rate
    stride, resumed, earlier = round_.stride or 1, round_.resumed_step, round_.earlier_step
    # Some unreported steps came before the first reported step.
    start = resumed if resumed is not None and resumed < first else first - min(stride, first or 1)
    if earlier is not None and start < earlier:
        yield began - (first - start) / rate, "repeated"
        if first >= earlier:
            yield began - (first - earlier) / rate, "training"
        elif round_.caught_up is not None:
            yield round_.caught_up, "training"
    else:
        yield began - (first - start) / rate, "training"
    for event in incidents:
        if (pause := event.pause) and event.round == round_.number:
            if pause.seconds:
                yield pause.since, "recovering"
                yield pause.since + pause.seconds, "training"
            elif pause.seconds is None and round_.reason != "Completed":
                yield max(pause.since + stride / pause.rate, event.time), "recovering"
    # The next step was due, and never came.
    if round_.silent_since is not None:
        yield min(max(round_.silent_since, ended), ended + stride / rate), "hanging"
    elif round_.broke:
        yield ended + stride / rate, "recovering"
