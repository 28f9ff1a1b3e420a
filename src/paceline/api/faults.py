"""Encodes the request by which `paceline drill` sends a signal to one rank."""

from paceline.api.status import Slot, Status, slot_name
from paceline.errors import PacelineError
from paceline.protocol.messages import Fault


def request(status: Status, role: str, signal: str, token: str) -> str:
    """Addresses the role's first replica and its attempt, so that no later attempt is hit."""
    present = status.group.present if status.group else set()
    slot = min((slot for slot in present if slot[0] == role), default=None)
    if not (status.group and slot):
        raise PacelineError(f"no replica of the role {role} is running")
    return f"{_address(slot, status.round, status.group.attempt(slot).version)}/{signal}/{token}"


def for_replica(requested: str, slot: Slot, round_: int, attempt: int) -> Fault | None:
    address, _, rest = requested.partition("/")
    if address != _address(slot, round_, attempt):
        return None
    return Fault(id=requested, signal=rest.partition("/")[0])


def _address(slot: Slot, round_: int, attempt: int) -> str:
    return f"{slot_name(slot)}.{round_}.{attempt}"
