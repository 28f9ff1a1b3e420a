"""The state of the queues after one scheduling pass, as `paceline queue` shows it."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from paceline.api.quantities import format_quantity
from paceline.api.status import format_time
from paceline.controller.claims import AdmissionState, with_progress
from paceline.json_types import Json
from paceline.scheduling.equivalence import PassResult
from paceline.scheduling.forecast import estimate_starts
from paceline.scheduling.model import ClusterResources, QueueStatus, QuotaUsage, Settings


@dataclass(frozen=True)
class QueueReport:
    result: PassResult
    cluster: ClusterResources
    settings: Settings
    held_back: Collection[str]  # the uids of the admitted jobs that may not start yet
    states: Mapping[str, AdmissionState]

    @cached_property
    def queues(self) -> dict[str, QueueStatus]:
        """The status of each queue. Jobs that are held back wait before all other jobs."""
        return {
            name: QueueStatus(
                each.use,
                [uid for uid in each.admitted if uid not in self.held_back],
                [*(uid for uid in each.admitted if uid in self.held_back), *each.waiting],
            )
            for name, each in self.result.queues.items()
        }

    async def estimate_starts(self) -> dict[str, float]:
        """Returns when the waiting jobs may start, by uid, judged by the latest progress."""
        if not any(each.waiting for each in self.queues.values()):
            return {}
        now, states = time.time(), self.states
        claims = [
            with_progress(claim, states[claim.key].job, now) if claim.key in states else claim
            for claim in self.result.claims
        ]
        return await asyncio.to_thread(estimate_starts, claims, self.cluster, self.settings, now)

    def dump(self, starts: Mapping[str, float], invalid: Mapping[str, str]) -> Json:
        """Returns each queue's usage and each job's place. `invalid` has errors by queue."""
        queues: list[Json] = []
        jobs: Json = {c.key: {"queue": c.queue, "priority": c.priority} for c in self.result.claims}
        for name in sorted({*self.queues, *self.cluster.queues}):
            status = self.queues.get(name, QueueStatus((), (), ()))
            queue = self.cluster.queues.get(name)
            queues.append(
                {
                    "name": name,
                    "cohort": queue.cohort if queue else "",
                    "stopPolicy": queue.stop if queue else "None",
                    "problem": invalid.get(name, ""),
                    "running": len(status.admitted),
                    "waiting": len(status.waiting),
                    "use": _dump_usage(status.use),
                }
            )
            for uid in status.admitted:
                jobs[uid]["queue"] = name
            for place, uid in enumerate(status.waiting, 1):
                jobs[uid] |= {"queue": name, "place": place}
                jobs[uid] |= {"estimatedStart": format_time(starts[uid])} if uid in starts else {}
        return {"version": 1, "queues": queues, "jobs": jobs}


def _dump_usage(usage: Sequence[QuotaUsage]) -> list[Json]:
    return [
        {
            "flavor": each.flavor,
            "resource": each.resource,
            "used": format_quantity(each.used),
            "quota": format_quantity(each.quota.nominal),
            "borrowed": format_quantity(each.borrowed),
        }
        for each in usage
    ]
