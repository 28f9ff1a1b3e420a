"""Carries out the steps of `lifecycle.pods.steps`: creates, patches and deletes pods."""

import asyncio
import contextlib
import hashlib
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator

from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.admission import placement, pod_groups
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.replicas import names, pod_spec
from paceline.backends.kubernetes.replicas.job_pods import JobPods
from paceline.frameworks import framework_of
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.cache import Cache
from paceline.kube.resources import EVENTS, PODS, SECRETS
from paceline.lifecycle.pods.predecessors import cannot_pause
from paceline.lifecycle.pods.refusals import brief
from paceline.lifecycle.pods.replica import PodInfo, PodReplica
from paceline.lifecycle.pods.steps import JobFacts, Step, deletion_grace, next_pod_steps
from paceline.lifecycle.rounds.stop import sidecar_seconds
from paceline.protocol.environment import fill_templates, rank_facts

_POD_NAME_SECONDS = 0.2
_SERVICE_NAME_SECONDS = 1.0  # an orphaned Service stays until someone deletes it
_LONGEST_EVENT_SECONDS = 60.0


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """Ignores that an object is gone, or that another object has taken its name."""
    try:
        yield
    except ApiError as error:
        is_replaced = re.search(r"metadata\.uid|UID in (the )?precondition", str(error))
        if error.code != 404 and not is_replaced:
            raise


class PodControl:
    def __init__(
        self, context: Context, cache: Cache[PodInfo], lost: set[str], authority: Callable[[], str]
    ) -> None:
        self._api, self._cache, self._installation = context.api, cache, context.installation
        self._lost_nodes, self._authority, self._job_of = lost, authority, context.jobs.get

    async def sync(self, pods: JobPods, replica: PodReplica) -> float | None:
        """Takes a replica's next steps. Returns when, on the monotonic clock, to call it again."""
        pod, grant = replica.pod, pods.status.grant
        since_end = max(time.time() - (pods.status.completion_time or 0), 0)
        job = JobFacts(
            is_final=pods.status.final,
            sidecars_until=time.monotonic() - since_end + sidecar_seconds(pods.plan, pods.status),
            is_refused=pod is None and pods.refusals.share(replica),
            knows_flavors=pods.additions is not None or not (grant.queue or grant.flavors),
            avoided_nodes=self._avoided_nodes(pods),
            authority=self._authority(),
        )
        steps, recheck = next_pod_steps(replica, job, time.monotonic())
        for step in steps:
            if step is Step.CREATE:
                recheck = await self._create(pods, replica)
            elif pod:
                recheck = await self._change(step, pods, replica, pod) or recheck
            if step is Step.FORGET:
                pods.drop(replica)
        return recheck

    async def discard(self, pod: PodInfo, *, job_is_gone: bool) -> None:
        """Deletes a pod that has no replica. A lost pod stays as a fence while its job exists."""
        if job_is_gone and (pod.node in self._lost_nodes or pod.fenced):
            if cannot_pause(pod):
                # The pod must delay a new job of the same name, but not this job's deletion.
                await self._patch(pod, {"metadata": {"ownerReferences": None}})
            await self._delete(pod, 1 if cannot_pause(pod) else 0)
        await self.release(pod, delete=True)

    async def release(self, pod: PodInfo, *, delete: bool, is_replaced: bool = False) -> None:
        """Removes the operator's finalizers from a pod."""
        if delete and not pod.deleting:
            await self._delete(pod, deletion_grace(pod, is_replaced=is_replaced))
        if pod.has_finalizer:
            removal = {"$deleteFromPrimitiveList/finalizers": list(pod.finalizers)}
            await self._patch(pod, {"metadata": removal})

    async def store_tails(self, pods: JobPods, *replicas: PodReplica) -> None:
        """Stores the end of the output of replicas whose pods have not been released yet."""
        lost, is_deleted = self._lost_nodes, pods.plan.requests.delete
        writes = [
            pods.tails.store(each, pod, can_fetch=bool(pod.node) and pod.node not in lost)
            for each in replicas
            if (pod := each.pod) and pod.has_finalizer and not is_deleted
        ]
        await asyncio.gather(*writes)

    async def delete_pod_group(self, pods: JobPods) -> None:
        """Deletes the job's PodGroup, for which Volcano reserves capacity even without pods."""
        if found := pod_groups.group_of(pods.job, pods.owner, pods.plan, None):
            try:
                await self._api.delete(found[0].resource, pods.owner.namespace, pods.owner.own_name)
            except ApiError as error:
                if error.code not in (403, 404):
                    raise
            pods.shared.pod_group = None

    async def _change(
        self, step: Step, pods: JobPods, replica: PodReplica, pod: PodInfo
    ) -> float | None:
        match step:
            case Step.RELEASE | Step.FORGET:
                await self.store_tails(pods, replica)
                goes_on = not (pods.status.final or pods.plan.policy.suspend)
                is_replaced = goes_on and replica.slot in pods.status.grant.slots()
                await self.release(pod, delete=step is Step.FORGET, is_replaced=is_replaced)
            case Step.FOLLOW_LOG:
                pods.tails.follow(replica, pod)
            case Step.FENCE:
                if not pod.fenced:
                    labels = {conventions.STANDING: "fenced"}
                    await self._patch(pod, {"metadata": {"labels": labels}})
                await self._delete(pod, 1)
            case Step.STOP_SIDECARS:  # this keeps the pod and its logs
                await self._patch(pod, {"spec": {"activeDeadlineSeconds": 1}})
            case Step.STOP_UNWRAPPED:
                assert replica.order
                grace = max(math.ceil(replica.order["grace"]), 1)
                if not pod.stopped and not pod.deleting:
                    await pods.tails.fetch(replica, pod)
                    await self._annotate(pod, conventions.STOPPED, "true")
                await self._delete(pod, grace)
            case Step.DELETE:
                await self._delete(pod, 1)
            case Step.OPEN_GATE:
                await self._annotate(pod, conventions.GATE, "open")
            case Step.UPDATE_AUTHORITY:
                await self._annotate(pod, conventions.AUTHORITY, self._authority())
            case Step.READ_EVENTS:
                return await self._read_events(pods, replica, pod)
        return None

    async def _read_events(self, pods: JobPods, replica: PodReplica, pod: PodInfo) -> float:
        """Finds out why a pod's sandbox is not ready. Returns when to look again."""
        creation, shared, since = replica.creation, pods.shared, replica.sandbox_pending_since or 0
        about = f"involvedObject.uid={pod.uid},type=Warning"
        events = await self._api.list(EVENTS, pod.namespace, fields=about)
        errors = [e.get("message", "") for e in events if e.get("reason") != "FailedScheduling"]
        creation.sandbox_error = brief(f"its pod cannot start: {errors[-1]}") if errors else ""
        secret, now = pod_spec.credential_name(pods.owner, pod.credential), time.monotonic()
        if f'"{secret}" not found' in creation.sandbox_error:
            shared.deleted_credentials.add(pod.credential)
            shared.credential = "" if shared.credential == pod.credential else shared.credential
            creation.lacks_credential = True
            return now
        creation.next_event_check = now + min(now - since, _LONGEST_EVENT_SECONDS)
        return creation.next_event_check

    async def _annotate(self, pod: PodInfo, name: str, value: str) -> None:
        await self._patch(pod, {"metadata": {"annotations": {name: value}}})

    async def _patch(self, pod: PodInfo, patch: Json) -> None:
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": pod.uid}}
        with _unless_gone():
            patched = await self._api.patch(PODS, pod.namespace, pod.name, patch, "strategic")
            self._cache.put(patched)

    async def _delete(self, pod: PodInfo, grace: int | None) -> None:
        if pod.deletion_grace is None or (grace is not None and grace < pod.deletion_grace):
            with _unless_gone():
                self._cache.put(
                    await self._api.delete(PODS, pod.namespace, pod.name, uid=pod.uid, grace=grace)
                )

    async def _create(self, pods: JobPods, replica: PodReplica) -> float | None:
        """Creates the replica's pod. Returns when to try again if that is not possible yet."""
        role, shared = replica.slot[0], pods.shared
        try:
            await self._create_shared(pods, replica)
            manifest = self._manifest(pods, replica)
            added = (pods.additions or {}).get(role, {})
            placement.apply_admission(manifest, added, pods.preferred_nodes.get(replica.slot, ""))
            if shared.gang and role in pods.plan.training:
                pod_groups.add_to_group(manifest, shared.gang, pods.owner, role)
            self._cache.put(
                await self._create_with_exact_name(pods, replica, manifest)
                or await self._api.add(PODS, manifest)
                or await self._api.get(PODS, pods.owner.namespace, manifest["metadata"]["name"])
            )
        except names.NameInUseError as error:
            replica.creation.refusal = str(error)
            return time.monotonic() + (_SERVICE_NAME_SECONDS if str(error) else _POD_NAME_SECONDS)
        except ApiError as error:
            if error.code in (0, 409, 429):
                raise
            pods.refusals.note_refusal(replica, error.code, error.message, time.monotonic())
            return replica.creation.not_before
        return None

    async def _create_with_exact_name(
        self, pods: JobPods, replica: PodReplica, manifest: Json
    ) -> Json | None:
        job = self._job_of(pods.owner.uid)
        is_served = job and conventions.SERVED in job["metadata"].get("annotations", {})
        if not job or not is_served or replica.creation.exact_name_failed:
            return None
        name = conventions.exact_name(job, *replica.slot)
        created = name and await names.create_pod(self._api, manifest, name, self._lost_nodes)
        replica.creation.exact_name_failed = not created
        return created or None

    async def _create_shared(self, pods: JobPods, replica: PodReplica) -> None:
        """Creates the Secrets, the Services and the PodGroup that the replica's pod needs."""
        owner, shared = pods.owner, pods.shared
        async with shared.lock:
            if not shared.services and framework_of(pods.job).ssh_directory(pods.job):
                await self._api.add(SECRETS, pod_spec.ssh_secret(owner))
            await self._apply_pod_group(pods)
            for service in names.services(pods.job, owner, replica.slot):
                if (name := service["metadata"]["name"]) not in shared.services:
                    await names.create_service(self._api, service)
                    shared.services.add(name)
            if replica.supervised and not shared.credential:
                token = secrets.token_hex(32)
                secret = {
                    "metadata": owner.metadata(pod_spec.credential_name(owner, digest(token))),
                    "immutable": True,
                    "stringData": {pod_spec.TOKEN_KEY: token},
                }
                await self._api.add(SECRETS, secret)
                shared.credential = digest(token)

    async def _apply_pod_group(self, pods: JobPods) -> None:
        queue = None if pods.status.grant.queue else pods.job.spec.queue
        found = pod_groups.group_of(pods.job, pods.owner, pods.plan, queue)
        if found and found[1] != pods.shared.pod_group:
            gang, group = found
            # If that scheduler is not installed, the pods are placed one by one.
            with _unless_gone():
                await self._api.apply(gang.resource, group)
                pods.shared.gang = gang
            pods.shared.pod_group = group

    def _avoided_nodes(self, pods: JobPods) -> set[str]:
        return self._lost_nodes.union(pods.status.avoided_nodes or ())

    def _manifest(self, pods: JobPods, replica: PodReplica) -> Json:
        job, slot, avoid = pods.job, replica.slot, sorted(self._avoided_nodes(pods))
        builder = pod_spec.PodBuilder(
            job, pods.owner, slot, replica.incarnation, self._installation, pods.workdir, avoid
        )
        if replica.supervised:
            return builder.supervised(self._authority(), pods.shared.credential)
        order, processes = replica.order, job.spec.roles[slot[0]].processes
        assert order
        known = rank_facts(order["place"], processes, processes, 0)
        values, wiring = {**known, "scratch": "/tmp", "root": "", "store": False}, order["wiring"]
        defaults = fill_templates(wiring["defaults"] | wiring["shell_defaults"], values)
        if processes > 1 and (variable := framework_of(job).processes_variable):
            defaults[variable] = str(processes)
        variables = fill_templates(wiring["variables"], values)
        gated = order["place"]["group_size"] > 1 and not order.get("turn")
        return builder.unwrapped(order["round"], known["rank"], variables, defaults, gated=gated)
