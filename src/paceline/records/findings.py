"""Collects the details of an incident: the traceback, the stacks and the advice."""

from collections.abc import Sequence
from dataclasses import asdict

from paceline.api.plan import Plan
from paceline.api.status import Incident, format_time
from paceline.diagnosis.causes import ADVICE, HANG
from paceline.diagnosis.exits import Blame
from paceline.diagnosis.stacks import RankStack, describe_stack, grouped
from paceline.json_types import Json
from paceline.lifecycle.failures.root_cause import all_evidence, stacks_of, stopped_in_error
from paceline.lifecycle.inputs import Replica

_MAX_TRACE = 4096


def of_incident(plan: Plan, incident: Incident, replicas: list[Replica]) -> Json:
    """Returns the incident's record. `replicas` are those of the decision that counted it."""
    replicas = [each for each in replicas if each.role not in plan.helpers]
    members = [each for each in replicas if each.report.round == incident.round]
    rules = plan.monitor.rules
    found = [*all_evidence(replicas, incident.round, rules), *stopped_in_error(members, rules)]
    own = next((e.diagnosis for e in found if e.incident.message == incident.message), None)
    hung = HANG in (incident.cause, incident.reason)
    others = [e for e in found if e.incident.rank not in (None, incident.rank)]
    return {
        "time": format_time(incident.time),
        "round": incident.round,
        "message": incident.message,
        "trace": own.trace[-_MAX_TRACE:] if own else "",
        "advice": own.advice if own else ADVICE.get(incident.cause or "", ""),
        "victims": sum(e.blame is Blame.SECONDARY for e in others),
        "alike": sum(e.incident.signature == incident.signature for e in others),
        "stacks": stack_groups(stacks_of(members), incident.rank, limit=8) if hung else [],
    }


def stack_groups(seen: Sequence[RankStack], first: int | None, limit: int) -> list[Json]:
    """Groups equal stacks. Only `limit` groups, including the largest, keep their frames."""
    groups = sorted(grouped(seen), key=lambda group: all(s.stack.rank != first for s in group))
    return [_group(g, at < limit - 1 or g is groups[-1]) for at, g in enumerate(groups[:1000])]


def _group(members: list[RankStack], whole: bool) -> Json:
    stack = members[0].stack
    replicas: dict[str, list[int]] = {}
    for role, index in dict.fromkeys(each.slot for each in members):
        replicas.setdefault(role, []).append(index)
    return {
        "ranks": [each.stack.rank for each in members],
        "replicas": replicas,
        "state": stack.state,
        "summary": describe_stack(stack),
        "note": stack.note if whole else "not shown, because there are too many different stacks",
        "frames": [asdict(frame) for frame in stack.frames] if whole else [],
        "threads": [list(map(asdict, each)) for each in stack.threads] if whole else [],
    }
