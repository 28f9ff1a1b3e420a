"""Follows a State's steps and collectives, and decides when the ranks form a new group.

When a collective fails, the rank blocks until the new group has formed. The script's iteration then
runs to its end as a void step. At the next fetch of a batch, everything returns to the top of the
broken step. `docs/development/in-place.md` describes the whole.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import distributed

from .. import sigterm
from ..sampler import Split
from ..saving.schedule import Decision
from . import fallback, joiner, needs, obstacles, sealing, shared_files, startup, stores
from .ddp import Modules
from .live_group import Settings
from .membership import JOIN_VARIABLE, Member, client
from .process_group import SKIPPABLE, ReplaceableGroup
from .regrouping import SETUP_KEY, Regrouping
from .setup_record import CallSite, call_site, described
from .spare import rank_variables
from .steps import Steps
from .stores import Stores

if TYPE_CHECKING:
    from ..state import State

_TOO_EARLY = "the ranks have made too few steps in this round"
_MAX_EARLY_COMMITS = 200
_STOP_SECONDS = 2.0  # after SIGTERM, for the controller to say whether the others go on


class _InterruptedError(Exception):
    """One of the library's own collectives has failed, where the next fetch is early enough."""


class Recovery:
    """Recovery in place for one rank. Only the first State of a process has one."""

    _group: ReplaceableGroup
    _stores: Stores
    _settings: Settings

    def __init__(self, state: State) -> None:
        self._skip = [state, *state._registry.objects.values()]
        self._variables = rank_variables.describe(self._skip)
        self._joiner = joiner.current
        self._steps: Steps | None = None  # from the first commit to the end of training
        self._regrouping: Regrouping | None = None
        self._fetches: dict[CallSite, str] = {}  # the record's obstacle at each first fetch
        self._fetch: CallSite = ()
        self._commits, self._first_size = 0, distributed.get_world_size()
        self._obstacle = ""
        self._is_prepared = self._is_due = self._is_closed = self._is_tolerant = False
        self._has_changed = self._joiner is not None
        self._is_usual_call, self._must_keep = True, False
        startup.record.has_state = True
        if not self._joiner:
            self._skip = []

    @property
    def version(self) -> int:
        """The newest membership version that this rank has heard of."""
        return client().latest.version if self._regrouping else 0

    @property
    def is_ruled_out(self) -> bool:
        """Whether an obstacle has left the script with its own process group."""
        return self._is_closed and not hasattr(self, "_group")

    @property
    def is_void(self) -> bool:
        return bool(self._steps and self._steps.has_void_commit and self._steps.rollback)

    def counts_void_commit(self, reader: FrameType) -> bool:
        """Returns whether a line gets the void step's own number from `state.step`.

        A log must not give that step's loss or samples the number of the step before. Conditions
        get the last true commit, so that nothing ends the loop or evaluates a step that is void.
        """
        return bool(self._steps and self.is_void and self._steps.loop.labels_output(reader))

    # What the State and the Sampler tell

    def join(self, state: State) -> None:
        """Returns when this joiner has the state of a peer."""
        assert self._joiner
        setup, self._group, self._stores = (
            self._joiner.setup,
            self._joiner.group,
            self._joiner.stores,
        )
        if state._directory != setup.directory:
            self._joiner.refuse(f"a rank that joins would save in {state._directory}")
        startup.record.size_obstacle = setup.record.size_obstacle
        steps = self._steps = Steps(state)
        self._joiner.end_guard()
        self._joiner.warm_up(steps.modules)
        regrouping = self._start(steps, setup.settings)
        regrouping.take_rank = self._joiner.rank_taker(self._variables, self._skip)
        self._skip, self._is_prepared = [], True
        client().report(stage="ready", port=self._stores.port, key=sealing.key)
        regrouping.regroup()
        regrouping.take_rank = None
        del os.environ[JOIN_VARIABLE]
        self._watch_other_groups()

    def before_batch(self, *, is_exhausted: bool) -> None:
        """Is called as the script asks for a batch, also if the epoch has none left."""
        if self._is_closed or threading.current_thread() is not threading.main_thread():
            return
        if not (steps := self._steps):
            self._fetch = call_site()
            self._fetches.setdefault(self._fetch, startup.record.obstacle)
            return
        if self._joiner:
            if call_site() != self._joiner.setup.fetch:  # the script only looks at a batch
                return
            self._end_setup(steps)
        elif steps.rollback and not (steps.has_void_commit or is_exhausted):
            return
        if not steps.rollback:
            if is_exhausted or not steps.is_at_top:
                return
            steps.take_mark()
            self._send_own_parts(steps)
            self._review(steps)
        self._begin_step(steps)

    def is_commit_void(self, state: State) -> bool:
        """Is called as a commit begins."""
        if self._is_closed:
            return False
        self._commits += 1
        if not (steps := self._steps):
            self._replace_group(state)
            return False
        if self._joiner:
            self._fall_back("a rank that joins has committed a step before its first batch")
        if steps.rollback:
            if problem := steps.undo():
                self._fall_back(problem)
            steps.has_void_commit = True
            return True
        assert self._group.live
        if steps.usage.commits > 1:
            fallback.keep_commit_at_mark(steps)
        if steps.has_reduced:
            steps.own.send_commit(self._group.own_rank, self._group.live.version)
        steps.has_commit = True
        client().report(committed=self._group.live.version)
        if self._commits == _MAX_EARLY_COMMITS and not self._is_prepared and not self._obstacle:
            why = "the script fetches batches ahead, keeps gradients, or does not call a DDP module"
            client().report(obstacle=why)
        return False

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Leaves the block if a rank is lost. The ranks then regroup at the next fetch."""
        self._is_tolerant = True
        try:
            yield
        except _InterruptedError:
            pass
        finally:
            self._is_tolerant = False

    def reviewed(self, decision: Decision) -> Decision:
        """Notes a new version that some rank has seen. Ranks that only leave stop nobody else."""
        if not (self._steps and self._group.live):
            return decision
        self._is_due |= decision.version > self._group.live.version
        if decision.stop:
            stops_all = sigterm.is_received()
            if stops_all and self._is_prepared:
                latest = client().wait(lambda latest: latest.rank is None, _STOP_SECONDS)
                stops_all = latest.ending or latest.rank is not None
            if not self._steps.state._peers.all_max([stops_all])[0]:
                self._is_due = True
                return decision._replace(stop=False)
        return decision

    @contextlib.contextmanager
    def saving(self, *, kept: bool) -> Iterator[None]:
        """Surrounds a save that the script has asked for, which must not be skipped."""
        if self._steps and self._steps.rollback:
            self._fall_back("the script has called save() in a step that a fault had broken")
        self._must_keep = kept
        yield
        self._must_keep = False

    def close(self, state: State, *, may_raise: bool = True) -> None:
        """Is called when training has ended. The code that follows may need every rank."""
        steps, regrouping = self._steps, self._regrouping
        if steps and regrouping and (steps.rollback or regrouping.absent):
            steps.state = state  # a weak reference is dead while Python frees the State
            try:
                self._fall_back("training has ended while the group was not whole")
            except SystemExit:
                if may_raise:
                    raise
                sys.stdout.flush()
                os._exit(sigterm.EXIT_CODE)
        if steps:
            steps.close()
            client().report(stage="done")
            client().on_change = lambda _: None
        self._is_closed, self._steps, self._regrouping = True, None, None

    # What the process group tells

    def answers(self, name: str, arguments: tuple[Any, ...]) -> bool:
        site, is_barrier, steps = call_site(), "barrier" in name, self._steps
        what = f"the collective in {described(site)}"
        if not is_barrier and self._group.world_size != self._first_size:
            self._fall_back(f"{what} may depend on the earlier number of ranks")
        if not (steps and self._regrouping):
            return False
        self._is_usual_call = is_barrier or site in steps.usage.in_last_step
        if steps.rollback and self._is_usual_call and name in SKIPPABLE:
            return True
        if steps.rollback or self._regrouping.absent:
            self._fall_back(f"{what} needs a rank that was lost")
        steps.calls.add(site)
        steps.usage.sized = steps.usage.sized if is_barrier else site
        return False

    def on_gradients(self) -> None:
        if (steps := self._steps) and steps.mark and self._group.live:
            steps.has_reduced = True
            steps.own.send_backward(self._group.own_rank, self._group.live.version)

    def on_failure(self, error: Exception, *, can_go_on: bool, is_own: bool = False) -> None:
        if not (self._is_prepared and self._regrouping and self._regrouping.live):
            raise error
        self._regrouping.live.abort()
        problem = ""
        if not can_go_on or (is_own and not self._is_usual_call):
            problem = f"a rank was lost during the collective in {described(call_site())}"
        elif self._steps:
            problem = self._steps.early_end()
        self._regroup(problem, is_in_step=True)

    def _on_library_failure(self, error: Exception) -> NoReturn:
        if not (self._is_prepared and self._regrouping and self._regrouping.live):
            raise error
        self._regrouping.live.abort()
        if self._is_tolerant:
            raise _InterruptedError from None
        problem = "a rank was lost while the ranks were saving"
        if not self._must_keep:
            self._regroup(problem)
        self._fall_back(problem)

    # Starting

    def _replace_group(self, state: State) -> None:
        """Replaces the script's process group. A commit is the first call that all ranks make."""
        peers, steps = state._peers, Steps(state)
        startup.record.obstacle = self._fetches.get(self._fetch, "the script has fetched no batch")
        obstacle = startup.record.obstacle or obstacles.of_group(peers.has_own_group)
        member = None
        if not (obstacle := obstacle or steps.modules.obstacle):
            try:
                self._stores = Stores(client().latest.address)
                member = Member(peers.rank, self._stores.address, self._stores.port)
            except (OSError, RuntimeError) as error:
                obstacle = f"a rank cannot serve a store: {error!r:.200}"
        found, members, (sealing.key, *_) = zip(*peers.all_gather((obstacle, member, sealing.key)))
        if not any(found):
            found = tuple(peers.all_gather(self._connect(steps, list(members))))
        if any(found):
            obstacles.report(next(filter(None, found)))
            startup.on_other_group, self._is_closed = lambda: None, True
            if self._regrouping:
                self._regrouping, client().on_change = None, lambda _: None
                del self._group
            steps.close()
            return
        assert self._group.live
        self._steps = steps
        self._group.bypass_to(distributed.group.WORLD)
        self._group.make_default()
        peers.use(self._group.live.group)
        steps.modules.use(self._group)
        steps.modules.watch_calls()
        self._watch_other_groups()
        client().report(
            stage="training",
            port=self._stores.port,
            key=sealing.key,
            obstacle=_TOO_EARLY,
            version=0,
        )

    def _connect(self, steps: Steps, members: list[Member]) -> str:
        """Forms the first group. Returns why it cannot; the job then keeps its own group."""
        peers, plain, backends = steps.state._peers, distributed.group.WORLD, obstacles.backends()
        timeout = plain._get_backend(torch.device(next(iter(backends)))).options._timeout
        self._settings = Settings(backends, timeout)
        self._group = ReplaceableGroup(peers.rank, peers.size, plain, self)
        try:
            self._group.live = self._start(steps, self._settings).begin(members)
        except (OSError, RuntimeError) as error:
            return f"the ranks cannot form a second process group: {error!r:.200}"
        return ""

    def _start(self, steps: Steps, settings: Settings) -> Regrouping:
        self._regrouping = Regrouping(steps, self._stores, settings, self._group.own_rank)
        self._regrouping.variables = self._variables
        steps.state._peers.on_failure = self._on_library_failure
        return self._regrouping

    def _watch_other_groups(self) -> None:
        def on_other_group() -> None:
            self._obstacle = "the script uses another process group"
            if self._has_changed:
                self._fall_back(self._obstacle)
            client().report(obstacle=self._obstacle)

        startup.on_other_group = on_other_group

    def _end_setup(self, steps: Steps) -> None:
        assert self._joiner
        if not self._joiner.is_warm:  # the script has wrapped its model after State
            steps.modules = Modules(steps.registry)
            self._joiner.warm_up(steps.modules)
        if not self._joiner.is_warm:
            self._fall_back("a rank that joins has other DDP modules than the ranks that train")
        self._group.listener, self._joiner = self, None
        steps.size_obstacle = steps.loop.size_obstacle()

    def _review(self, steps: Steps) -> None:
        """Tells the supervisor what this job can do. That may change with every step."""
        obstacle = self._obstacle or self._group.obstacle or steps.obstacle
        if not (self._is_prepared or obstacle):
            examples = steps.modules.examples(self._group)
            if examples and steps.state._saver.has_compared:
                steps.size_obstacle, directory = steps.loop.size_obstacle(), steps.state._directory
                files = shared_files.in_use()
                setup = startup.record, directory, self._settings, examples, self._fetch, files
                stores.put(self._stores.own, SETUP_KEY, joiner.Setup(*setup))
                self._is_prepared = True
        if self._is_prepared or obstacle:
            client().report(obstacle=obstacle, fixed=needs.for_resize(steps))
            # After a fault in the script's own collective, no survivor may hold the last commit.
            has_peer = steps.state._peers.size > 1 and not steps.usage.in_last_step
            steps.state._schedule.recovers_in_place = has_peer and not obstacle

    # Changing the group

    def _begin_step(self, steps: Steps) -> None:
        """Returns when the group is fit for the marked step, and the sampler has its shares."""
        regrouping = self._regrouping
        assert regrouping
        may_be_resized = bool(steps.rollback)
        while True:
            live = regrouping.live
            assert live
            split = Split(live.position, len(live.members), regrouping.size)
            if steps.rollback:
                if problem := steps.roll_back(split):
                    self._fall_back(problem)
                self._send_own_parts(steps)
            if may_be_resized and (problem := steps.loop.set_size(regrouping.size)):
                self._fall_back(problem)
            steps.sampler._use_split(split)
            self._group.live, waits = live, 0.0
            if regrouping.absent and not (live.is_aborted or self._is_due):
                with self.interruptible():
                    reason = regrouping.wait_reason(enough=True)
                    waits, version = steps.state._peers.all_max([bool(reason), self.version])
                    self._is_due = version > live.version
                    if reason and not self._is_due:
                        regrouping.log_wait(reason)
            if not self._is_prepared or not (live.is_aborted or self._is_due or waits):
                return
            self._regroup(waits=bool(waits))
            may_be_resized = True

    def _regroup(self, problem: str = "", **details: bool) -> None:
        steps, regrouping = self._steps, self._regrouping
        assert steps
        assert regrouping
        self._has_changed, self._is_due, self._group.live = True, False, None
        problem = problem or self._obstacle or self._group.obstacle or steps.obstacle
        fallback.keep_commit_at_mark(steps)
        try:
            regrouping.regroup(problem, **details)
        except SystemExit:
            self.stop()
            raise
        self._group.renumber(regrouping.rank, regrouping.size)
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(regrouping.size)))

    def _send_own_parts(self, steps: Steps) -> None:
        assert self._regrouping
        assert self._regrouping.live
        steps.send_own_parts(self._regrouping.rank, self._regrouping.live.version)

    def _fall_back(self, reason: str) -> NoReturn:
        try:
            if self._regrouping:
                self._regrouping.fall_back(reason, kept=self._must_keep)
            client().exit_for_restart(reason)
        finally:
            self.stop()

    def stop(self) -> None:
        """Lets later collectives run or fail as they are, such as in a `finally` block."""
        if self._regrouping:
            self._group.live, self._first_size = self._regrouping.live, self._group.world_size
        self._is_closed, self._steps, self._regrouping = True, None, None
