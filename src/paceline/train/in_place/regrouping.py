"""Forms the group of a new membership version, and brings all of its members to the same step."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from .. import sigterm
from ..objects import by_rank, rng
from ..peers import Peers
from ..sampler import Position
from ..saving.saver import SaverState
from ..storage.ownership import DirectoryLock
from ..storage.packing import Packed, unpack
from . import needs, stores
from .fallback import save_for_restart
from .live_group import LiveGroup, Settings
from .membership import Member, Membership, client, exit_stopped
from .own_parts import Differences, Record
from .steps import Steps
from .stores import Stores

_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.001, 0.05
_STOP_SECONDS = 2.0  # after SIGTERM, for the controller to say whether the others go on
_NEIGHBOURS = 2  # so that any two ranks can be lost at once
SETUP_KEY = "setup"


class Summary(NamedTuple):
    """What a member tells the others when their group has formed."""

    rank: int
    step: int  # at its mark, or -1 for a joiner
    position: Position | None
    records: dict[int, list[Record]]  # its own, and those that it holds for lost ranks
    own_parts_matter: bool
    saver: SaverState


class Regrouping:
    """Keeps the live group of one rank."""

    def __init__(self, steps: Steps, own_stores: Stores, settings: Settings, rank: int) -> None:
        self._steps, self._stores, self._settings = steps, own_stores, settings
        self.rank, self.size = rank, 0
        self.live: LiveGroup | None = None
        self.variables: Any = None  # of this rank's set-up, for a spare that takes its place
        self.take_rank: Callable[[Membership], Any] | None = None  # of a spare
        self.is_resplit = False  # some step has had other shares than in an undisturbed run
        self._members: tuple[Member, ...] = ()  # of the last group in which this rank had the state
        self._tried = 0
        self._differences: dict[int, Differences] = {}  # of ranks that were lost
        self._records: dict[int, list[Record]] = {}
        self._matter = self._has_lost_work = False
        client().on_change = self._abort_if_broken

    @property
    def absent(self) -> set[int]:
        return set(range(self.size)) - {member.rank for member in self._members}

    def begin(self, members: list[Member]) -> LiveGroup:
        """Forms the round's first group."""
        self.size, self._members = len(members), tuple(members)
        store = self._stores.of(members[0])
        return self._use(LiveGroup(store, 0, members, self.rank, self._settings))

    def wait_reason(self, enough: bool) -> str:
        """Returns why the coming step must wait for the absent ranks, or an empty string."""
        return self._never_without(enough) or needs.in_coming_step(self._steps, self.absent)

    def regroup(self, problem: str = "", *, is_in_step: bool = False, waits: bool = False) -> None:
        """Returns when this rank can make the marked step. With a `problem`, it exits."""
        steps = self._steps
        top = steps.at_top()
        if steps.mark and not (top and steps.can_reach(steps.mark.position)):
            problem = problem or "a rank was lost after the optimizer's step had begun"
        while True:
            is_broken = not waits and bool(self.live and self.live.is_aborted)
            client().report(broken=is_broken, waiting=waits)
            membership = self._next_membership(problem)
            client().report(broken=False)
            try:
                if not (live := self._form(membership)):
                    continue
                received, waits = self._agree(live, membership, top, problem)
            except (OSError, RuntimeError):  # a member is lost, so a newer version will come
                waits = False
                if self.live:
                    self.live.abort()
                continue
            if received:
                top = self._adopt(received)
            if top and (received or (is_in_step and not steps.rollback)):
                steps.make_void(*top)
            client().report(stage="training", version=live.version, waiting=waits)
            if not waits:
                self.is_resplit |= bool(self.absent)
                return

    def log_wait(self, reason: str) -> None:
        absent = " and ".join(f"rank {rank}" for rank in sorted(self.absent)[:4])
        self._steps.state._peers.log_on_rank0(f"waiting for {absent}, because {reason}")

    def fall_back(self, reason: str, *, kept: bool = False) -> NoReturn:
        """Saves what this rank holds, and exits so that the job starts a new round."""
        client().ask_for_restart(reason)
        if self.live:
            self.live.abort()
        own = self._steps.own
        for member in self._members:
            self._records.setdefault(member.rank, []).extend(
                own.held(self._stores.own, member.rank)
            )
        is_exact_run = (self._matter or own.matter) and not self.is_resplit
        save_for_restart(
            self._steps,
            {rank: self._records.get(rank, []) for rank in range(self.size) if rank != self.rank},
            must_be_exact=is_exact_run or own.has_differing_objects,
            has_lost_work=self._has_lost_work,
            kept=kept,
        )
        client().exit_for_restart(reason)

    def _never_without(self, enough: bool) -> str:
        differing = [name for rank in self.absent for name in self._objects_of(rank)]
        return needs.in_every_step(self._steps, differing, enough=enough)

    def _objects_of(self, rank: int) -> list[str]:
        return self._differences[rank].objects if rank in self._differences else []

    def _next_membership(self, problem: str) -> Membership:
        is_member = bool(self._members)

        def is_new(latest: Membership) -> bool:
            return latest.version > self._tried and (is_member or latest.rank is not None)

        client().wait(lambda latest: is_new(latest) or sigterm.is_received())
        latest = client().wait(is_new, _STOP_SECONDS)
        if latest.ending or not is_new(latest):
            self.fall_back(problem or "a rank was told to stop while the group was not whole")
        if latest.rank is None:
            self._steps.state._is_unsaved = False  # the other ranks go on
            exit_stopped()
        if latest.rank != self.rank and self.take_rank:
            self.variables, self.rank = self.take_rank(latest), latest.rank
        self._tried = latest.version
        return latest

    def _form(self, membership: Membership) -> LiveGroup | None:
        """Returns None if a newer version comes before all members have arrived."""
        members, key = membership.members, f"arrived/{membership.version}"
        store, began = self._stores.of(members[0]), time.monotonic()
        store.add(key, 1)
        while store.add(key, 0) < len(members):
            # Another member may be in a long evaluation.
            pause = min(_POLL_SECONDS + (time.monotonic() - began) / 100, _SLOW_POLL_SECONDS)
            latest = client().wait(lambda latest: latest.version > membership.version, pause)
            if latest.ending or latest.version > membership.version:
                return None
        self._stores.keep_only(members)
        return self._use(LiveGroup(store, membership.version, members, self.rank, self._settings))

    def _use(self, live: LiveGroup) -> LiveGroup:
        self.live, own, count = live, self._steps.own, len(live.members)
        self._abort_if_broken(client().latest)
        # Neighbours on other nodes come first, because a node takes all of its ranks along.
        later = [live.members[(live.position + at) % count] for at in range(1, count)]
        later.sort(key=lambda member: member.host == self._stores.address)
        own.neighbours = [self._stores.of(member) for member in later[:_NEIGHBOURS]]
        for store in (self._stores.own, *own.neighbours):
            stores.put(store, f"variables/{self.rank}", self.variables)
        return live

    def _abort_if_broken(self, latest: Membership) -> None:
        if (live := self.live) and latest.version > live.version:
            gone = set(live.members) - set(latest.members)
            if any(member.rank not in latest.leaving for member in gone):
                live.abort()

    def _agree(
        self, live: LiveGroup, membership: Membership, top: Any, problem: str
    ) -> tuple[Any, bool]:
        """Returns the state if this rank has received one, and whether the members must wait."""
        steps, peers = self._steps, Peers.of(live.group)
        summaries: list[Summary] = peers.all_gather(self._summary(live))
        source = max(summaries, key=lambda each: each.step)  # the first of those that are ahead
        current = {each.rank for each in summaries if each.step == source.step}
        self._matter = any(each.own_parts_matter for each in summaries)
        for each in summaries:
            for rank, records in each.records.items():
                self._records[rank] = [*self._records.get(rank, ())[-8:], *records]
        earlier, earlier_size = self._members, self.size
        if source.position is None:
            problem = "no rank that is left has the state"
        elif not steps.can_reach(source.position):
            problem = problem or "a rank was lost while the other ranks were in different epochs"
        self._members, self.size = live.members, membership.size
        try:
            reason = ""
            if self.rank in current and not problem:
                lost = {member.rank for member in earlier if member.rank < self.size} - current
                problem = self._note_lost(lost, top, enough=membership.enough)
                if self.size != earlier_size:
                    problem = problem or needs.for_resize(steps)
                reason = self.wait_reason(membership.enough) if self.absent else ""
            problems, reasons = zip(*peers.all_gather((problem, reason)))
            if any(problems):
                self.size = earlier_size
                self._has_lost_work = any(each.startswith(needs.LOST_WORK) for each in problems)
                self.fall_back(next(filter(None, problems)))
            received = self._hand_over(peers, source.rank, current, top)
        except BaseException:
            self._members, self.size = earlier, earlier_size
            raise
        self.is_resplit |= bool(earlier_size) and self.size != earlier_size
        self._save_with(live, source.saver, [each.saver for each in summaries])
        if any(reasons):
            self.log_wait(next(filter(None, reasons)))
        else:
            text = f"{len(live.members)} of {self.size} ranks go on at step {source.step}"
            steps.state._peers.log_on_rank0(text)
        return received, any(reasons)

    def _save_with(self, live: LiveGroup, source: SaverState, each: list[SaverState]) -> None:
        """Lets the State save with the new group. The first member owns the directory."""
        state = self._steps.state
        state._schedule.restart(is_new=not state._saver.round)
        state._peers.use(live.group)
        state._saver.regroup(state._schedule, source, each)
        state._postponed, state._kept = 0, None
        if live.position:
            state._release()
            state._lock = None
        elif not state._lock:
            state._lock = DirectoryLock(state._directory, live.version)

    def _summary(self, live: LiveGroup) -> Summary:
        steps, own = self._steps, self._steps.own
        gone = set(self._members) - set(live.members)
        records = {member.rank: own.held(self._stores.own, member.rank) for member in gone}
        records[self.rank] = own.records()
        step, position = (steps.mark.step, steps.mark.position) if steps.mark else (-1, None)
        return Summary(self.rank, step, position, records, own.matter, steps.state._saver.state())

    def _note_lost(self, lost: set[int], top: Any, *, enough: bool) -> str:
        """Works out what the lost ranks had of their own. Returns a problem, or an empty string."""
        steps, own = self._steps, self._steps.own
        assert steps.mark
        step = steps.mark.step
        lost = {r for r in lost if r not in self._differences or self._differences[r].step != step}
        # Such a rank may have been lost in the code that follows the optimizer's step.
        unfinished = {r for r in lost if all(e[:2] < (step, 0) for e in self._records.get(r, ()))}
        if unfinished and (work := needs.in_previous_step(steps, unfinished)):
            return work
        now, about = own.of(*top), {"matter": self._matter, "loads": steps.begins_loader}
        found = {r: own.differences(self._records.get(r, ()), step, now, **about) for r in lost}
        for rank, each in found.items():
            tops = [e.sums for e in sorted(self._records.get(rank, ())) if e[:2] == (step, 0)]
            self._differences[rank] = each._replace(sums=b"".join(tops[-1:]))
        inexact = [rank for rank, each in found.items() if not each.is_exact]
        # With a spare, every step has all ranks, so the run can still equal an undisturbed run.
        stays_whole = self._never_without(enough) or not (self.absent or self.is_resplit)
        has_objects = own.has_differing_objects or any(map(self._objects_of, inexact))
        if inexact and (stays_whole or has_objects):
            return f"rank {min(inexact)} was lost with values that no other rank has"
        return ""

    def _hand_over(self, peers: Peers, source: int, current: set[int], top: Any) -> Any:
        assert self.live
        ranks, steps = self.live.ranks, self._steps
        if self.rank not in current:
            return unpack(peers.receive(ranks.index(source)))
        if self.rank == source and (others := [r for r in ranks if r not in current]):
            history = steps.usage, self._differences, self.is_resplit, steps.own.draws
            data = memoryview(Packed((*top, steps.mark, history), len(ranks)).copy())
            for rank in others:
                peers.send(data, ranks.index(rank))
        return None

    def _adopt(self, received: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        steps, (states, random, mark, history) = self._steps, received
        steps.usage, differences, self.is_resplit, steps.own.draws = history
        # A copy, so that nothing refers to the received buffer when this step is over.
        self._differences = unpack(memoryview(Packed(differences).copy()))
        if mine := self._differences.get(self.rank):
            # After some steps without this rank, only its generators are still of use.
            states = by_rank.overlaid(states, mine.of_objects if mine.step == mark.step else [])
        random = mine.random(random) if mine else rng.capture()
        mark = unpack(memoryview(Packed(mark).copy()))
        if mine and mine.step == mark.step:
            mark.loop.use_sums(mine.sums)
        steps.load(states, mark)
        return states, random
