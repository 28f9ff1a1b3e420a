"""Computes what each incident has cost, and how much another kind of recovery would save."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from paceline.api.history import Event, History
from paceline.json_types import Json
from paceline.records.history import Interval

# What a fault still costs, in steps: with kept state, and in addition when a spare takes over.
_REPEATED_STEPS, _JOINING_STEPS = 1, 2
_LEAST_SECONDS = 1.0


@dataclass
class Cost:
    unnoticed: float = 0.0  # until the incident was noticed, which no kind of recovery shortens
    restart: float = 0.0  # from then until the next step, including the script's set-up
    repeated: float = 0.0
    was_queued: bool = False  # no replica stayed, because the job lost its grant

    @property
    def seconds(self) -> float:
        return self.unnoticed + self.restart + self.repeated


def costs(history: History, listed: Iterable[Interval]) -> dict[int, Cost]:
    """Divides the lost time among the incidents. The keys are the incidents' numbers."""
    reasons = {each.number: each.reason for each in history.rounds}
    ended_by = {
        each.round: each
        for each in reversed(history.incidents)
        if not each.in_round and each.reason == reasons.get(each.round)
    }
    found: dict[int, Cost] = defaultdict(Cost)
    latest = 0
    for each in listed:
        latest = each.round or latest
        if each.activity in ("training", "unrecorded"):
            continue
        if each.activity in ("setup", "repeated"):
            event = ended_by.get(each.round - 1)
        else:
            event = _incident_near(history, each) if each.round else ended_by.get(latest)
        if event is None:
            continue
        cost, seconds = found[event.number], each.end - each.start
        if each.activity == "repeated":
            cost.repeated += seconds
        elif each.activity in ("queueing", "suspended"):
            cost.was_queued = True
        else:
            unnoticed = min(max(event.time - each.start, 0), seconds) if each.round else 0
            cost.unnoticed += unnoticed
            cost.restart += seconds - unnoticed
    return dict(found)


def _incident_near(history: History, pause: Interval) -> Event | None:
    """Returns the incident of a pause within a round. An incident is noticed after its start."""
    events = [each for each in history.incidents if each.round == pause.round]
    earlier = events[-1] if events and events[-1].in_round and pause.activity != "hanging" else None
    return next((each for each in events if each.time >= pause.start), earlier)


def savings(history: History, by_incident: Mapping[int, Cost], spec: Json) -> Iterator[Json]:
    """Yields each change that would have saved time in the listed incidents, with its figure."""
    if not history.rate or spec.get("framework", "pytorch") != "pytorch" or spec.get("keepState"):
        return
    roles = spec.get("roles", {})
    rounds = {each.number: each for each in history.rounds}
    uses_train = any(each.resumed_step is not None for each in history.rounds)
    by_state = by_survivors = by_spare = 0.0
    for event in history.incidents:
        if not (cost := by_incident.get(event.number)) or not (round_ := rounds.get(event.round)):
            continue
        step = 1 / (event.pause.rate if event.pause else history.rate)
        by_state += max(cost.repeated - _REPEATED_STEPS * step, 0)
        ranks = sum(n * roles.get(name, {}).get("processes", 1) for name, n in round_.sizes.items())
        is_fault = event.role is not None and ranks > 1
        has_survivors = not cost.was_queued and (is_fault or event.kind == "resize")
        # A job with `paceline.train` has shown whether it can recover in place.
        if not has_survivors or round_.first_step is None or (uses_train and not event.in_place):
            continue
        role = roles.get(event.role, {})
        size = round_.sizes.get(event.role or "", 0)
        is_elastic = size > role.get("minReplicas", role.get("replicas", size))
        if event.kind == "resize" or is_elastic:
            by_survivors += cost.restart
        elif not role.get("spares"):
            by_spare += max(cost.restart - _JOINING_STEPS * step, 0)
    alike = "if all ranks hold the same state"
    if uses_train:
        options = [("--spares 1", by_spare, "")]
    else:
        in_place, both = by_state + by_survivors, "paceline.train and --spares 1"
        options = [
            (
                "--keep-state DIR",
                by_state,
                "if the script uses Lightning or Hugging Face's Trainer",
            ),
            ("paceline.train", in_place, alike if by_survivors else ""),
            (both, in_place + by_spare if by_spare >= _LEAST_SECONDS else 0, alike),
        ]
    for option, seconds, condition in options:
        if seconds >= _LEAST_SECONDS:
            yield {"option": option, "seconds": round(seconds, 3), "condition": condition}
