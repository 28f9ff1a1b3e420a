"""The limits of `spec.monitor`: what is tallied for them, and when one has been passed."""

import re
from dataclasses import replace

from paceline.api.status import Incident, Slot, Status, from_ranges, to_ranges
from paceline.diagnosis.causes import PEER_LOST
from paceline.lifecycle.observations import World

Refusal = tuple[str, str]  # a reason, and the same in words

_MAX_ERRORS = 32
_BUG_LIMIT = 5
_BUGS = ("Exception", "MissingModule", "MissingCommand")
# Exceptions about the world around the job, which may mend while the job retries.
_CIRCUMSTANCE = re.compile(
    r"Connect|Time(?:d )?out|Unavailable|Errno|OSError|IOError|HTTP|URLError|FileNotFound|socket",
    re.IGNORECASE,
)
# Those that no waiting mends. A RuntimeError or a failed assertion may well be about the world.
_SLIP = re.compile(
    r": (?:Syntax|Indentation|Tab|Name|UnboundLocal|Attribute|Type|Import|ModuleNotFound"
    r"|Key|Index|ZeroDivision|NotImplemented|Recursion)Error\b"
)
# A try that reports no steps may have trained and saved all the same, if it lasted this long.
_SILENT_WORK_SECONDS = 60.0


def tally_failure(world: World, status: Status, incident: Incident) -> Status:
    """`incident` is a failure that has been counted."""
    monitor, tally = world.plan.monitor, status.ledger.tally
    if slot := slot_of(incident):
        status = tally_failed(world, status, slot)
    if monitor.max_same_error is None and monitor.fail_fast is False:
        return status
    step = status.progress.step if status.progress else None
    got_further = step is not None and (tally.step is None or step > tally.step)
    errors = {} if got_further else tally.errors
    key = _error_key(world, incident)
    # The most frequent stay, or many errors in turn would push each other out for ever.
    others = sorted(errors.keys() - {key}, key=lambda each: (-errors[each], each))
    kept = {each: errors[each] for each in others[: _MAX_ERRORS - 1]}
    is_bug = incident.cause in _BUGS and not is_circumstantial(incident)
    is_bug = is_bug and bool(monitor.fail_fast or _SLIP.search(incident.message))
    in_vain = is_bug and (step is not None or _was_short(world, status, slot))
    tally = replace(
        status.ledger.tally,
        step=step,
        errors=kept | {key: errors.get(key, 0) + 1},
        bug=key if in_vain else "",
        bugs=(tally.bugs + 1 if errors and tally.bug == key else 1) if in_vain else 0,
    )
    return replace(status, ledger=replace(status.ledger, tally=tally))


def tally_failed(world: World, status: Status, slot: Slot) -> Status:
    if world.plan.monitor.max_failure_rate is None:
        return status
    tally = status.ledger.tally
    tally = replace(tally, failed=to_ranges(from_ranges(tally.failed) | {slot}))
    return replace(status, ledger=replace(status.ledger, tally=tally))


def tally_restart(status: Status) -> Status:
    tally = replace(status.ledger.tally, restarts=status.ledger.tally.restarts + 1)
    return replace(status, ledger=replace(status.ledger, tally=tally))


def too_many_failed(world: World, status: Status) -> Refusal | None:
    if (limit := world.plan.monitor.max_failure_rate) is None:
        return None
    failed = from_ranges(status.ledger.tally.failed)
    everyone = {slot for slot in status.grant.slots() if not world.conduct(slot).helper} | failed
    if failed and len(failed) / len(everyone) > limit:
        share = f"{len(failed)} of {len(everyone)} replicas have failed"
        return "FailureRateExceeded", f"{share}; maxFailureRate is {limit:g}"
    return None


def repeats_itself(world: World, status: Status, incident: Incident) -> Refusal | None:
    monitor, tally, key = world.plan.monitor, status.ledger.tally, _error_key(world, incident)
    if incident.retry:
        return None
    if (limit := monitor.max_same_error) is not None:
        times = tally.errors.get(key, 0)
        why = f"the same error {times} times without progress; maxSameError is {limit}"
        return ("RepeatedError", why) if times > limit else None
    if monitor.fail_fast is not False and tally.bug == key and tally.bugs > _BUG_LIMIT:
        return (
            "RepeatedError",
            f"the same bug {tally.bugs} times in a row without progress; see failFast",
        )
    return None


def restarts_are_spent(world: World, status: Status) -> Refusal | None:
    """Asked before the whole group is restarted for a failure."""
    monitor, done = world.plan.monitor, status.ledger.tally.restarts
    if not monitor.job_restart:
        return "PermanentError", "the whole job would have to restart, and jobRestart is false"
    if (limit := monitor.max_job_restarts) is not None and done >= limit:
        return "JobRestartsExceeded", f"after {done} restarts; maxJobRestarts is {limit}"
    return None


def is_circumstantial(incident: Incident) -> bool:
    """Whether the error is about the world around the job, and so may pass."""
    return incident.cause == PEER_LOST or bool(_CIRCUMSTANCE.search(incident.message))


def slot_of(incident: Incident) -> Slot | None:
    role, index = incident.role, incident.index
    return None if role is None or index is None else (role, index)


def likeness(incident: Incident) -> str:
    return incident.signature or f"{incident.reason} {incident.exit_code}"


def _error_key(world: World, incident: Incident) -> str:
    """A hundred replicas that each meet an error once, and go on, repeat nothing."""
    slot = slot_of(incident)
    is_own = slot and world.conduct(slot).alone and world.plan.monitor.restart_scope != "Group"
    return likeness(incident) + (f" {incident.role}-{incident.index}" if is_own else "")


def _was_short(world: World, status: Status, slot: Slot | None) -> bool:
    began = status.group.turn(slot).since if status.group and slot else status.ledger.tally.began
    return began is None or world.now - began < _SILENT_WORK_SECONDS
