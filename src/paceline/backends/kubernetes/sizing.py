"""The operator's writes to the size in a job's own object, for kubectl and for scale requests."""

import time
from collections.abc import Callable

from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.replicas.job_pods import Crew
from paceline.backends.kubernetes.scale_requests import ScaleRequests
from paceline.kube.api import Api, ApiError, Json
from paceline.kube.cache import Cache
from paceline.kube.resources import JOBS
from paceline.lifecycle import scaling
from paceline.lifecycle.observations import Replica


class Sizing:
    def __init__(
        self,
        api: Api,
        jobs: Cache[Json],
        requests: ScaleRequests,
        wake_after: Callable[[str, float], None],
    ) -> None:
        self._api, self._jobs, self._requests, self._wake_after = api, jobs, requests, wake_after

    async def settle(self, obj: Json) -> Json | None:
        """Fills in `spec.scale`, or clears it after a change of `replicas`. Returns the result."""
        patch = conventions.scale_patch(obj, conventions.sizes(obj))
        metadata, note = obj["metadata"], patch["metadata"]["annotations"]
        settled = obj["spec"].get("scale") == patch["spec"]["scale"]
        if job_object.is_deleting(obj) or (
            settled and note.items() <= metadata.get("annotations", {}).items()
        ):
            return None
        patch["metadata"]["resourceVersion"] = metadata["resourceVersion"]
        try:
            patched = await self._api.patch(JOBS, metadata["namespace"], metadata["name"], patch)
        except ApiError as error:
            if error.code not in (400, 403, 422):
                raise
            return None  # a policy forbids it, which costs only `kubectl scale` its memory
        self._jobs.put(patched)
        is_news = patched["metadata"]["resourceVersion"] != metadata["resourceVersion"]
        return patched if is_news else None

    async def serve_requests(self, obj: Json, crew: Crew, replicas: list[Replica]) -> None:
        """`obj` is the version that the plan was read from, but for its status."""
        queue, before = self._requests.queue_of(obj), crew.plan.requests
        if queue is None or before.delete:
            return
        after, wake = scaling.advance(
            crew.job, crew.plan, crew.status, replicas, queue, time.time()
        )
        if wake is not None:
            self._wake_after(crew.owner.uid, wake - time.time())
        if after == before:
            return
        begun = None if before.scaling else after.scaling
        if begun and not await self._requests.is_next(obj, begun.request):
            return
        owner, patch = crew.owner, job_object.scaling_patch(obj, after)
        try:
            self._jobs.put(await self._api.patch(JOBS, owner.namespace, owner.name, patch))
        except ApiError as error:
            if error.code not in (400, 403, 413, 422) or not after.scaling:
                raise
            why = f"the cluster refuses the change to {owner.name}: {error}"
            await self._requests.fail(obj, after.scaling.request, "Refused", why)
