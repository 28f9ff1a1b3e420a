"""The one scheduler of a cluster. It runs apart from the jobs' turns, which never wait for it.

A turn takes the latest word on its job, stores it, and then acts on it. Until the withdrawal of a
replica's room has been stored and the replica has gone, the scheduler is told that the replica is
alive. So whichever grants a crash leaves stored, no two of them give the same room.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from paceline.api.status import Grant
from paceline.backends.kubernetes.admission import pod_groups
from paceline.backends.kubernetes.admission.cluster_cache import Survey, Tenant
from paceline.backends.kubernetes.admission.kueue import KUEUE, Kueue
from paceline.backends.kubernetes.admission.queue_status import Board
from paceline.backends.kubernetes.admission.state import Case
from paceline.backends.kubernetes.node_health.witnesses import NodeAddress
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.job_pods import JobPods
from paceline.backends.kubernetes.replicas.runtime import PodRuntime
from paceline.controller.backend import StoredJob
from paceline.controller.claims import wants, with_progress
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.scheduling.model import Claim, Outcome, Settings, Standing
from paceline.scheduling.scheduler import schedule

log = logging.getLogger(__name__)
_REST_FACTOR = 3  # so scheduling takes a quarter of the processor at most
_LEISURE_FACTOR, _LONGEST_LEISURE_SECONDS = 20, 10.0  # after pods have only found their nodes
_CLAIMS_AT_A_TIME = 32
_RETRY_SECONDS = 1.0
_LOOK_SECONDS = 10.0
_MAX_SLEEP_SECONDS = 60.0
_UNREADY = "waits for the operator to read the cluster's nodes and queues"


class Admission:
    def __init__(
        self,
        api: Api,
        namespaces: Sequence[str],
        site: pod_spec.Installation,
        settings: Settings,
        fleet: PodRuntime,
        *,
        job_of: Callable[[str], Json | None],
        leads: Callable[[], bool],
    ) -> None:
        self._site, self._settings, self._fleet, self._job_of = site, settings, fleet, job_of
        self.standings: dict[str, Standing] = {}
        self._cases: dict[str, Case] = {}
        self._departed: dict[str, Claim] = {}  # of jobs that have gone before their pods
        self._survey = Survey(api, namespaces, fleet.cache, self._see_cluster)
        self._survey.nodes.share(fleet.witness_nodes.update, NodeAddress.of)
        self._kueue = Kueue(
            api, namespaces, self._cases, self._survey, fleet.queue.add, job_of, leads
        )
        self._board = Board(api, self._cases, self._survey, leads)
        self._due, self._curious = asyncio.Event(), asyncio.Event()
        self._pass_seconds = 0.0
        self._leisure: asyncio.TimerHandle | None = None
        self._looked = -1.0  # when the latest look for new queues and for Kueue began
        self._lost: frozenset[str] = frozenset()
        self._is_serving = False  # so a job whose wish has changed will have an answer soon

    async def run(self, knows_all_jobs: Callable[[], bool]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._survey, self._kueue, self._board):
                tasks.create_task(part.run())
            tasks.create_task(self._look_around(tasks))
            while not (self._survey.ready and self._kueue.ready and knows_all_jobs()):
                await asyncio.sleep(0.02)
            self._is_serving = True
            while True:
                began = time.monotonic()
                self._due.clear()
                if self._leisure:
                    self._leisure.cancel()
                    self._leisure = None
                sleep = await self._try_a_pass()
                self._pass_seconds = time.monotonic() - began
                await asyncio.sleep(min(_REST_FACTOR * self._pass_seconds, 5))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._due.wait(), sleep)

    def grant(self, job: StoredJob) -> Grant | None:
        """None if the job's turn should wait for the next pass, which then calls for it."""
        crew = self._fleet.jobs[job.uid]
        case = self._case(crew)
        if self._is_serving and not case.is_resting and case.answered != case.wish:
            self._due.set()
            return None
        grant = case.grant
        if case.keeper == "kueue":
            grant = self._kueue.grant_for(case)
        elif case.answered is None and not grant.sizes and wants(crew.plan, crew.status):
            grant = replace(grant, shortfall=_UNREADY)
        case.unstored |= grant.slots()
        return grant

    def committed(self, job: StoredJob) -> None:
        """Call it once a turn has stored its status and noted its actions."""
        if (case := self._cases.get(job.uid)) is None:
            return
        case.unstored = set()
        if case.keeper == "kueue":
            self._kueue.tend(case.crew.owner)
        seen, case.seen = case.seen, None if case.is_resting else case.claim()
        if _unseated(seen) != _unseated(case.seen) or self._fleet.nodes.lost != self._lost:
            self._due.set()
        elif seen != case.seen and not self._leisure:
            pause = min(_LEISURE_FACTOR * self._pass_seconds, _LONGEST_LEISURE_SECONDS)
            self._leisure = asyncio.get_running_loop().call_later(pause, self._due.set)

    def forget(self, uid: str) -> None:
        if case := self._cases.pop(uid, None):
            self._kueue.tend(case.crew.owner)
            if case.keeper == "us" and not case.is_resting:
                self._departed[uid] = replace(case.claim(), wants=False, unplaced={})
            self._due.set()

    def _case(self, crew: JobPods) -> Case:
        case = self._cases.get(uid := crew.owner.uid)
        if case is None or case.crew is not crew:
            obj = self._job_of(uid)
            assert obj  # a crew goes when its job does
            case = self._cases[uid] = Case(crew, obj["metadata"], self._site)
        return case

    def _see_cluster(self, pod: Tenant | None) -> None:
        case = self._cases.get(pod.job) if pod else None
        if not (case and case.keeper == "us"):  # or else its job's turn tells
            self._due.set()

    async def _look_around(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            began, is_asked = time.monotonic(), self._curious.is_set()
            self._curious.clear()
            try:
                await self._kueue.discover(tasks)
                if is_asked:
                    await self._survey.catch_up()
                    self._looked = began
                    self._due.set()
            except ApiError as error:
                log.warning("cannot tell whether Kueue is installed: %s", error)
                self._curious.set()
                await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._curious.wait(), _LOOK_SECONDS)

    def _keeper(self, case: Case) -> Literal["us", "kueue", "gang"] | None:
        """Who admits the job. None while a name that it gives may only just have been defined."""
        job, grant, catalog = case.crew.job, case.grant, self._survey.catalog
        if self._kueue.has(case.crew.owner) or (
            self._kueue.is_installed and grant.sizes and grant.queue.startswith(KUEUE)
        ):
            return "kueue"
        is_new = not grant.sizes and wants(case.crew.plan, case.crew.status)
        if is_new and self._looked < case.since and any(catalog.misgivings(job)):
            self._curious.set()
            return None
        if catalog.has_queue(job.namespace, job.spec.queue or "default"):
            return "us"
        gang = pod_groups.gang_of(job)
        is_volcanos = gang is pod_groups.VOLCANO and not case.has_kueues_label
        if is_new and job.spec.queue and self._kueue.is_installed and not is_volcanos:
            return "kueue"
        return "gang" if is_volcanos or (gang and not job.spec.queue) else "us"

    async def _try_a_pass(self) -> float:
        """Returns how long to sleep."""
        try:
            wake = await self._pass()
        except Exception:
            log.exception("cannot schedule; jobs keep what they have")
            self._is_serving = False
            for uid in self._cases:
                self._fleet.queue.add(uid)
            return _LOOK_SECONDS
        self._is_serving = True
        return min(wake - time.time(), _MAX_SLEEP_SECONDS) if wake else _MAX_SLEEP_SECONDS

    async def _pass(self) -> float | None:
        cases = [self._case(crew) for crew in self._fleet.jobs.values()]
        ours, claims = [], self._claims_of_the_departed()
        for number, case in enumerate(cases, 1):
            if not number % _CLAIMS_AT_A_TIME:
                await asyncio.sleep(0)  # a job gains no room meanwhile, so its claim stays safe
            case.keeper = self._keeper(case)
            if case.keeper == "us" and not case.is_resting:
                ours.append((case, case.wish))
                claims.append(self._claim(case))
            elif case.keeper:
                self._pass_on(case)
        self._lost = frozenset(self._fleet.nodes.lost)
        counted = {case.crew.owner.uid for case in cases if case.keeper == "us"}
        site = self._survey.site(counted | self._departed.keys(), self._lost)
        settings = self._settings
        if not self._survey.sees_nodes:
            settings = replace(settings, quota_only=True)
        # In a thread, so that a restart need not wait for a long pass.
        outcome = await asyncio.to_thread(schedule, claims, site, settings, time.time())
        for case, wish in ours:
            self._tell(case, wish, outcome)
        self.standings = outcome.queues
        self._board.show(outcome, claims, site, settings)
        return outcome.wake

    def _claim(self, case: Case) -> Claim:
        crew, claim = case.crew, case.claim()
        if claim.grant.queue.startswith(KUEUE):
            claim = replace(claim, grant=replace(claim.grant, queue="", flavors={}))
        claim = self._survey.catalog.seat(
            claim, crew.job, self._survey.labels_of(crew.owner.namespace)
        )
        return with_progress(claim, crew.plan, crew.status)

    def _claims_of_the_departed(self) -> list[Claim]:
        claims = []
        for uid, claim in list(self._departed.items()):
            left = [pod for pod in self._survey.pods_of(uid) if pod.slot[0] in claim.roles]
            if left:
                nodes = {pod.slot: pod.node for pod in left if pod.node}
                claims.append(replace(claim, alive={pod.slot: () for pod in left}, nodes=nodes))
            else:
                del self._departed[uid]
        return claims

    def _pass_on(self, case: Case) -> None:
        """Another scheduler's job gets from us what it asks for, and its pods count as anyone's."""
        crew, word = case.crew, None
        if case.keeper == "gang":
            asks = wants(crew.plan, crew.status)
            word = Grant.of(crew.plan.roles, crew.plan.desired) if asks else Grant()
        if (case.word, case.answered) != (word, case.wish):
            case.word, case.answered = word, case.wish
            self._fleet.queue.add(crew.owner.uid)

    def _tell(self, case: Case, wish: object, outcome: Outcome) -> None:
        crew, before = case.crew, case.grant
        grant = case.explained(outcome.grants[uid := crew.owner.uid])
        additions = self._survey.catalog.additions
        crew.additions = {role: additions(names) for role, names in grant.flavors.items()}
        crew.rooms = outcome.nodes.get(uid, {})
        if grant != before or case.answered != wish:
            self._fleet.queue.add(uid)
        case.word, case.answered = grant, wish
        if grant.slots() != before.slots():
            self._due.set()


def _unseated(claim: Claim | None) -> Claim | None:
    return claim and replace(claim, nodes={}, unplaced={})
