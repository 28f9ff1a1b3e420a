"""Decides what happens to a job, from its stored status and its observed replicas. Pure.

The caller stores the returned status first and carries out the actions second. It is always safe
to decide again from the old or the new status, so a crash between the two steps loses nothing.
"""

from dataclasses import dataclass, replace

from paceline.api.plan import Plan
from paceline.api.status import Grant, Status
from paceline.lifecycle.desired_state import deadlines
from paceline.lifecycle.failures.bad_nodes import release_avoided_nodes
from paceline.lifecycle.failures.failure_policy import record_default_limit
from paceline.lifecycle.failures.hangs import detect_hang
from paceline.lifecycle.failures.size_fallback import forget_lifted_fallback, with_fallback
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.replica_actions import Action, replica_actions
from paceline.lifecycle.rounds.end import update_round
from paceline.lifecycle.rounds.helper_roles import update_helpers
from paceline.lifecycle.rounds.ranks import record_placement
from paceline.lifecycle.rounds.start import between_rounds, record_join_failures
from paceline.lifecycle.spares import promote_spares, record_spare_failures
from paceline.lifecycle.status_text import describe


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
    """Returns the job's next status and the actions to take. It counts at most one incident.

    Since `attentive_since` the controller has run without a stall or a jump of its clock.
    """
    stored, plan = status, with_fallback(plan, status).with_positions(status)
    inputs = DecisionInput(plan, {replica.slot: replica for replica in replicas}, now)
    timers = Timers(now, attentive_since)
    status = forget_lifted_fallback(plan, replace(status, grant=grant))
    status = record_default_limit(inputs, status)
    inputs, status = promote_spares(inputs, record_spare_failures(inputs, status))
    if status.group:
        status = update_round(inputs, timers, status)
        inputs, status = promote_spares(inputs.with_positions(status), status)
    if not status.group and not status.final:
        status = between_rounds(inputs, timers, status, status.incident == stored.incident)
    if status.group:
        status = record_join_failures(inputs, timers, status, status.incident == stored.incident)
        status = detect_hang(inputs, timers, status)
    status = release_avoided_nodes(inputs, timers, update_helpers(inputs, status))
    status, actions = replica_actions(inputs, timers, status)
    status = record_placement(inputs, stored, describe(inputs, timers, status))
    for deadline in deadlines(plan, status):
        timers.set(deadline)
    return Decision(status, actions, timers.earliest)
