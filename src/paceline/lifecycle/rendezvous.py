"""Decides which replica hosts the rendezvous, and which address each replica is given for it."""

from collections.abc import Callable, Mapping

from paceline.api.plan import Plan
from paceline.api.status import Slot, Status
from paceline.lifecycle.directives import Directive
from paceline.protocol.messages import ADDRESS_VARIABLE


def rendezvous_addresses(
    plan: Plan, status: Status, directives: Mapping[Slot, Directive], address: Callable[[Slot], str]
) -> dict[Slot, str]:
    """Returns the address for each replica's order. A replica that is left out gets no order yet.

    The host is the first member of the open round, or else the replica that will probably be the
    first member of the next round. `address` returns an empty text while a replica has no address.
    """
    helpers, is_open = plan.helpers, bool(status.group)
    ranks = {
        slot: directive.place["group_rank"]
        for slot, directive in directives.items()
        if (directive.verb != "prepare") == is_open and slot[0] not in helpers
    }
    host = address(min(ranks, key=ranks.__getitem__)) if ranks else ""
    found = {}
    for slot, directive in directives.items():
        if directive.verb != "run" or slot[0] in helpers:
            found[slot] = host or address(slot)
        elif directive.place["group_rank"] == 0 and not plan.roles[slot[0]].supervised:
            # Its pod is created from this order, so only the kubelet can fill in the address.
            found[slot] = f"$({ADDRESS_VARIABLE})"
        elif host:
            found[slot] = host
    return found
