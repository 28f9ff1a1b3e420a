"""Passes the states of the ranks to the controller, and their membership to the ranks."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from paceline.protocol.environment import rank_facts
from paceline.protocol.membership import Membership, RankMembership, RankReport, Stage
from paceline.protocol.messages import Order, Place, encode

from .masking.redaction import masked

# A new version usually comes sooner, and the controller should not work on this report meanwhile.
_BROKEN_SECONDS = 0.5
_MAX_REASON = 1000


class MembershipRelay:
    def __init__(self, address: str, report: Callable[..., None]) -> None:
        self.ranks: dict[int, RankReport] = {}  # of the current round
        self.true_ranks: dict[int, int] = {}  # by placeholder, once a spare has been promoted
        self._address, self._report = address, report
        self._order: Order | None = None
        self._planned = 0  # ranks in a replica, according to the manifest
        self._membership: Membership | None = None
        self._is_ending = False
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._sent: dict[int, RankMembership] = {}

    def begin(self, order: Order, planned: int, ranks: list[int]) -> None:
        """Forgets the earlier ranks. Call it before the ranks of a round start."""
        self._order, self._planned, self._is_ending = order, planned, False
        self.ranks, self._writers = {rank: RankReport(rank) for rank in ranks}, {}
        self.true_ranks = {}

    @property
    def is_spare(self) -> bool:
        return bool(self._order and self._order.get("spare"))

    def promote(self, order: Order) -> None:
        """Gives a spare's ranks their true numbers. Their connections keep the placeholders."""
        true = self.true_ranks = dict(zip(self.ranks, sorted(dict(order["joiners"])), strict=True))
        self.ranks = {true[n]: replace(state, rank=true[n]) for n, state in self.ranks.items()}
        self._writers = {true[rank]: writer for rank, writer in self._writers.items()}
        self._order, self._sent = order, {}
        self._send()
        self._report(ranks=self.reports(), spare_rank=0)

    def on_start(self, rank: int, attempt: int) -> None:
        self.ranks[rank] = RankReport(rank, attempt)

    def on_exit(self, rank: int) -> None:
        self._writers.pop(rank, None)
        self.ranks[rank] = replace(self.ranks[rank], exited=True)

    def reports(self) -> tuple[RankReport, ...]:
        """Returns nothing for ranks that do not use `paceline.train`."""
        is_used = any(each.attempt or each.stage != "setup" for each in self.ranks.values())
        return tuple(self.ranks.values()) if is_used or self._writers else ()

    def is_joining(self, rank: int) -> bool:
        """Says whether the rank is a joiner that no membership has included yet."""
        state = self.ranks.get(rank)
        is_new = state and state.attempt and state.stage in ("setup", "ready")
        return bool(is_new) and self._view(rank)["rank"] is None

    def on_state(self, writer: asyncio.StreamWriter, rank: int, round_: int, body: Any) -> None:
        """Takes a line of a rank's `watch` connection. Raises an error for a malformed line."""
        known = self.ranks.get(rank := self.true_ranks.get(rank, rank))
        if not (known and self._order and round_ == self._order["round"]) or known.exited:
            writer.close()  # or a process that the script has started would wait for an answer
            return
        if self._writers.get(rank) is not writer:
            self._writers[rank] = writer
            self._sent.pop(rank, None)
        state = self.ranks[rank] = _parsed(known, body)
        self._send()
        if state == replace(known, broken=True):
            asyncio.get_running_loop().call_later(_BROKEN_SECONDS, self._publish_unless_ending)
        else:
            self._publish()

    def on_membership(self, membership: Membership) -> None:
        old = self._membership  # the new message may be from a controller that has been replaced
        if not old or _age(old) <= _age(membership):
            self._membership = membership
            self._send()

    def on_order(self, order: Order) -> None:
        """Tells the ranks when their round ends. Call it before they get SIGTERM."""
        if own := self._order:
            is_same = (order["round"], order.get("turn")) == (own["round"], own.get("turn"))
            if not is_same or (order["verb"] != "run" and not order.get("leaves")):
                self.end()

    def end(self) -> None:
        self._is_ending = True
        self._send()

    def _publish(self) -> None:
        self._report(ranks=self.reports())

    def _publish_unless_ending(self) -> None:
        """The next round may have begun by now, and its report must not have the old ranks."""
        if not self._is_ending:
            self._publish()

    def _send(self) -> None:
        for rank, writer in self._writers.items():
            if (view := self._view(rank)) != self._sent.get(rank) and not writer.is_closing():
                self._sent[rank] = view
                writer.write(encode(dict(view)))

    def _view(self, rank: int) -> RankMembership:
        assert self._order
        order, state, known = self._order, self.ranks[rank], self._membership
        if known is None or known["round"] != order["round"]:
            known = self._first_membership(order)
        place = Place(
            first_rank=0,
            group_rank=0,
            world_size=known["world_size"],
            group_size=known["group_size"],
        )
        is_first = not state.attempt and not known["version"]
        is_member = any(each[0] == rank and each[2] == state.port for each in known["members"])
        return RankMembership(
            version=known["version"],
            size=rank_facts(place, self._planned, len(self.ranks), 0)["world_size"],
            members=known["members"],
            rank=rank if is_first or (is_member and not self.is_spare) else None,
            leaving=[] if self.is_spare else known["leaving"],
            enough=known["enough"],
            key=known["key"],
            ending=self._is_ending,
            address=self._address,
        )

    def _first_membership(self, order: Order) -> Membership:
        serving = [each for each in self.ranks.values() if each.port and not each.attempt]
        return Membership(
            round=order["round"],
            version=0,
            world_size=order["place"]["world_size"],
            group_size=order["place"]["group_size"],
            members=[(each.rank, self._address, each.port) for each in serving],
            leaving=[],
            enough=True,
            key=serving[0].key if serving else "",
        )


def _age(membership: Membership) -> tuple[int, int]:
    return membership["round"], membership["version"]


def _parsed(known: RankReport, body: Any) -> RankReport:
    """The controller drops a connection that carries an invalid report, so each type is checked."""
    given = dict(body)
    fields: dict[str, Any] = {"stage": given["stage"]}
    if fields["stage"] not in get_args(Stage):
        raise ValueError("unknown stage")
    fields |= {name: int(given.get(name) or 0) for name in ("port", "version", "committed")}
    fields |= {name: bool(given.get(name)) for name in ("broken", "waiting")}
    fields["key"] = str(given.get("key") or "")[:_MAX_REASON]
    for name in ("obstacle", "fixed", "fallback", "rerun"):
        fields[name] = masked(str(given.get(name) or ""))[:_MAX_REASON]
    return replace(known, **fields)
