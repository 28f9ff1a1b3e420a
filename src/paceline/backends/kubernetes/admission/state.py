"""One job as the cluster's scheduler holds it. Nothing here needs storing."""

import contextlib
import functools
import time
from dataclasses import replace
from datetime import datetime
from typing import Literal

from paceline.api.status import Grant, Slot
from paceline.backends.kubernetes.admission.placement import constraints_of, demand_of
from paceline.backends.kubernetes.replicas import pod_spec as pods
from paceline.backends.kubernetes.replicas.job_pods import JobPods
from paceline.controller.claims import claim_of, wants
from paceline.formats import kueue
from paceline.json_types import Json
from paceline.scheduling.model import Amounts, Claim, Constraints


class Case:
    def __init__(self, crew: JobPods, metadata: Json, site: pods.Installation) -> None:
        self.crew, self._site, self.since = crew, site, time.monotonic()
        # A time of creation is in whole seconds, so of jobs that share one, the first seen leads.
        born = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
        self.created = born + 1 - 1 / (1 + max(time.time() - born, 0))
        self.has_kueues_label = kueue.QUEUE_LABEL in metadata.get("labels", {})
        self.keeper: Literal["us", "kueue", "gang"] | None = None
        self.word: Grant | None = None  # the scheduler's latest
        self.answered: object = None  # the wish that it answers
        self.unstored: set[Slot] = set()  # in grants that a turn may have stored for all we know
        self.seen: Claim | None = None  # after the latest turn
        self._unplaced: dict[Slot, float] = {}
        self._obstacle, self._is_refused = "", False  # of the pod that was last seen without a node

    @property
    def grant(self) -> Grant:
        return self.word or self.crew.status.grant

    @property
    def wish(self) -> object:
        """Once this has changed, the latest word will not do for a turn."""
        crew, spec = self.crew, self.crew.job.spec
        asks = wants(crew.plan, crew.status)
        return crew.plan.roles, asks, spec.priority, spec.priority_class, spec.autoscale

    @property
    def holds(self) -> bool:
        """Whether it has pods, or may yet make some."""
        members = self.crew.replicas.values()
        return bool(
            self.unstored or self.crew.status.grant.sizes or any(each.is_alive for each in members)
        )

    @property
    def is_resting(self) -> bool:
        """The scheduler then has nothing to say of it."""
        crew = self.crew
        unsettled = self.grant.sizes or crew.status.grant.shortfall
        return not (wants(crew.plan, crew.status) or self.holds or unsettled)

    @functools.cached_property
    def pods(self) -> dict[str, Json]:
        """The spec of each role's pod, which cannot change."""
        job, owner = self.crew.job, self.crew.owner
        drafts = {
            role: pods.PodBuilder(job, owner, (role, 0), 1, self._site, "", ())
            for role in job.spec.roles
        }
        return {role: draft.supervised("", "")["spec"] for role, draft in drafts.items()}

    @functools.cached_property
    def _needs(self) -> dict[str, tuple[Amounts, Constraints]]:
        needs: dict[str, tuple[Amounts, Constraints]] = {}
        for role, pod in self.pods.items():
            needs[role] = self.crew.plan.roles[role].resources, Constraints()
            # The API server will refuse such a pod, and say what is wrong with it.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                needs[role] = demand_of(pod), constraints_of(pod)
        return needs

    def claim(self) -> Claim:
        crew, needs, grant = self.crew, self._needs, self.grant
        living = {slot: member for slot, member in crew.replicas.items() if member.is_alive}
        nodes = {slot: m.pod.node for slot, m in living.items() if m.pod and m.pod.node}
        granted = grant.slots()
        # A pod that a ResourceQuota refuses has no more use for its room than one with no node.
        asked = {slot for slot, member in living.items() if member.pod or member.creation.refusal}
        self._unplaced = {
            slot: self._unplaced.get(slot) or time.time()
            for slot in (asked | self._unplaced.keys()) & granted - nodes.keys()
        }
        for member in (living[slot] for slot in self._unplaced if slot in living):
            if why := member.pod.blocked_reason if member.pod else member.creation.refusal:
                self._obstacle, self._is_refused = why, member.pod is None
                break
        promised = granted | crew.status.grant.slots() | self.unstored
        return replace(
            claim_of(crew.owner.uid, self.created, crew.job, crew.plan, crew.status),
            roles={n: replace(r, resources=dict(needs[n][0])) for n, r in crew.plan.roles.items()},
            grant=grant,
            alive=dict.fromkeys(promised | living.keys(), ()),
            nodes=nodes,
            avoid=frozenset(crew.status.avoided_nodes or ()),
            unplaced=self._unplaced,
            constraints={role: constraints for role, (_, constraints) in needs.items()},
        )

    def explained(self, grant: Grant) -> Grant:
        """Adds what the scheduler no longer knows, or never knew."""
        word = self.grant
        is_unheard = word.reason == "Preempted" and word.sizes != self.crew.status.grant.sizes
        if is_unheard and grant.sizes == word.sizes:
            # Only one pass names who took the room, and the next may come before the job's turn.
            return replace(grant, reason=word.reason, shortfall=word.shortfall)
        if grant.reason != "PlacementTimeout" or not self._obstacle:
            return grant
        if self._is_refused:
            # Nothing tells us when a ResourceQuota is raised, so its pauses must not grow.
            why = f"let go of its room for now: {self._obstacle}"
            return replace(grant, shortfall=why, timeouts=0)
        return replace(grant, shortfall=f"{grant.shortfall}: {self._obstacle}")
