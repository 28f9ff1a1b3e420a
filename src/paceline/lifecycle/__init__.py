"""Decides what happens to a job, from what is stored and what is seen. Pure.

The caller stores the returned status first and carries out the actions second. Deciding again from
either the old or the new status is always safe, so a crash between the two loses nothing.
"""

from dataclasses import dataclass, replace

from paceline.api.plan import Plan
from paceline.api.status import Grant, Status
from paceline.lifecycle.description import describe
from paceline.lifecycle.ending import follow_round
from paceline.lifecycle.hangs import watch
from paceline.lifecycle.helpers import follow_helpers
from paceline.lifecycle.nodes import relent
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.population import Action, tend_replicas
from paceline.lifecycle.retries import note_default_limit
from paceline.lifecycle.size_fallback import forget_lifted_fallback, with_fallback
from paceline.lifecycle.starting import between_rounds, note_setbacks


@dataclass(frozen=True)
class Decision:
    status: Status
    actions: list[Action]
    wake: float | None  # when to decide again even if nothing happens


def decide(
    plan: Plan,
    status: Status,
    grant: Grant,
    replicas: list[Replica],
    now: float,
    attentive_since: float = 0.0,
) -> Decision:
    plan = with_fallback(plan, status)
    world = World(plan, {replica.slot: replica for replica in replicas}, now, [], attentive_since)
    before = status.incident
    status = forget_lifted_fallback(plan, replace(status, grant=grant))
    status = note_default_limit(world, status)
    if status.group:
        status = follow_round(world, status)
    if not status.group and not status.final:
        status = between_rounds(world, status, may_judge=status.incident == before)
    if status.group:
        status = note_setbacks(world, status, may_judge=status.incident == before)
        status = watch(world, status)
    status = relent(world, follow_helpers(world, status))
    status, actions = tend_replicas(world, status)
    return Decision(describe(world, status), actions, min(world.alarms, default=None))
