"""Brings pods to the state that their replicas call for. Every step is safe to repeat."""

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
from paceline.backends.kubernetes.replicas import exact_names, pod_spec, services, ssh
from paceline.backends.kubernetes.replicas.job_pods import Crew
from paceline.backends.kubernetes.replicas.log_tails import fetch_tail
from paceline.backends.kubernetes.replicas.pod_info import Sighting, brief
from paceline.backends.kubernetes.replicas.pod_replica import Member
from paceline.backends.kubernetes.replicas.predecessors import cannot_pause
from paceline.frameworks import framework_of
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.cache import Cache
from paceline.kube.resources import EVENTS, PODS, SECRETS
from paceline.supervisor.environment import facts, filled

_MAX_RETRY_SECONDS = 10.0
_SIDECAR_GRACE_SECONDS = 5
_STALLED_SECONDS = 5.0
_NAME_SECONDS = 0.2
_SERVICE_SECONDS = 1.0  # one that was orphaned stays until someone deletes it
_MALFORMED = re.compile(r'cannot be handled as a Pod|^Pod "[^"]*" is invalid: ')


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        # Or another pod has its name by now.
        if error.code != 404 and not re.search(
            r"metadata\.uid|UID in (the )?precondition", str(error)
        ):
            raise


class Chores:
    def __init__(
        self,
        api: Api,
        cache: Cache[Sighting],
        site: pod_spec.Site,
        lost_nodes: set[str],
        authority: Callable[[], str],
        job_of: Callable[[str], Json | None],
    ) -> None:
        self._api, self._cache, self._site, self._job_of = api, cache, site, job_of
        self._lost_nodes, self._authority = lost_nodes, authority

    async def tend(self, crew: Crew, member: Member) -> float | None:
        """Returns when, on the monotonic clock, there will be more to do."""
        pod = member.pod
        if pod is None and not (member.forget or member.fence or member.dismiss_by):
            return await self._create(crew, member)
        if pod and member.release:
            await self.keep_tail(crew, member)
            await self.release(pod, forget=member.forget)
        if member.forget:
            crew.drop(member)
        elif pod and not pod.over and not member.vanished:
            return await self._steer(crew, member, pod)
        return None

    async def discard(self, pod: Sighting, *, stranded: bool, job_is_gone: bool) -> None:
        """For a pod that is no replica's. A lost one stays while its job does, as a fence."""
        if job_is_gone and (stranded or pod.fenced):
            if cannot_pause(pod):
                # It stays to hold back a new job of the same name, but not this job's deletion.
                await self._patch(pod, {"metadata": {"ownerReferences": None}})
            await self._delete(pod, 1 if cannot_pause(pod) else 0)
        await self.release(pod, forget=True)

    async def keep_tail(self, crew: Crew, member: Member) -> None:
        pod = member.pod
        if pod is None or member.tail_stored or not pod.held or crew.plan.requests.delete:
            return
        if not member.tail_complete and pod.node and pod.node not in self._lost_nodes:
            if member.follower:
                await asyncio.wait([member.follower], timeout=1)
            await fetch_tail(self._api, member, pod)
        if member.tail:
            await crew.tails.keep(pod, member.tail)
        member.tail, member.tail_stored = "", True

    async def _steer(self, crew: Crew, member: Member, pod: Sighting) -> float | None:
        order = member.order
        if pod.deleting and pod.running and not (member.supervised or member.follower):
            # The kubelet removes a deleted pod's log as soon as its container has ended.
            member.follower = asyncio.create_task(fetch_tail(self._api, member, pod, follow=True))
        if member.fence:
            if not pod.fenced:
                await self._patch(pod, {"metadata": {"labels": {conventions.STANDING: "fenced"}}})
            await self._delete(pod, 1)
        elif pod.exit and crew.status.final:
            if not pod.has_deadline:
                # Stops the sidecars, and keeps the pod and its logs.
                await self._patch(pod, {"spec": {"activeDeadlineSeconds": 1}})
        elif order and (member.spent or (order["verb"] == "stop" and not pod.exit)):
            if not pod.stopped and not pod.deleting:
                await fetch_tail(self._api, member, pod)
                await self._patch(pod, {"metadata": {"annotations": {conventions.STOPPED: "true"}}})
            await self._delete(pod, max(math.ceil(order["grace"]), 1))
        elif member.dismiss_by and not pod.exit:
            # One that leaves on our word leaves its pod behind, for whoever wants to look at it.
            if (member.connected or member.report.leaving) and member.dismiss_by > time.monotonic():
                return member.dismiss_by
            await self._delete(pod, 1)
        elif not pod.node and not self._shunned(crew).issuperset(pod.avoids):
            await self._delete(pod, 1)  # it shuns a node that is back, and may fit nowhere else
        elif member.let_in and not pod.let_in:
            await self._patch(pod, {"metadata": {"annotations": {conventions.GATE: "open"}}})
        elif member.supervised and pod.authority != (authority := self._authority()):
            await self._patch(
                pod, {"metadata": {"annotations": {conventions.AUTHORITY: authority}}}
            )
        elif member.unready_since is not None:
            return await self._look_for_obstacle(crew, member, pod, member.unready_since)
        return None

    async def _look_for_obstacle(
        self, crew: Crew, member: Member, pod: Sighting, since: float
    ) -> float:
        """Only Events say why a pod's volumes or network cannot be set up."""
        if (due := max(since + _STALLED_SECONDS, member.look_after)) > time.monotonic():
            return due
        about = f"involvedObject.uid={pod.uid},type=Warning"
        events = await self._api.list(EVENTS, pod.namespace, fields=about)
        said = [e.get("message", "") for e in events if e.get("reason") != "FailedScheduling"]
        member.obstacle = brief(f"its pod cannot start: {said[-1]}") if said else ""
        if f'"{pod_spec.credential_name(crew.owner, pod.credential)}" not found' in member.obstacle:
            crew.lost_credentials.add(pod.credential)
            crew.credential = "" if crew.credential == pod.credential else crew.credential
            await self._delete(pod, 1)
        member.look_after = time.monotonic() + min(time.monotonic() - since, 60)
        return member.look_after

    async def release(self, pod: Sighting, *, forget: bool) -> None:
        if forget and not pod.deleting:
            await self._delete(pod, _SIDECAR_GRACE_SECONDS if pod.exit else None)
        if pod.held:
            removal = {"$deleteFromPrimitiveList/finalizers": list(pod.finalizers)}
            await self._patch(pod, {"metadata": removal})

    async def _patch(self, pod: Sighting, patch: Json) -> None:
        patch = patch | {"metadata": patch.get("metadata", {}) | {"uid": pod.uid}}
        with _unless_gone():
            self._cache.put(
                await self._api.patch(PODS, pod.namespace, pod.name, patch, "strategic")
            )

    async def _delete(self, pod: Sighting, grace: int | None) -> None:
        if pod.deletion_grace is None or (grace is not None and grace < pod.deletion_grace):
            with _unless_gone():
                self._cache.put(
                    await self._api.delete(PODS, pod.namespace, pod.name, uid=pod.uid, grace=grace)
                )

    async def _create(self, crew: Crew, member: Member) -> float | None:
        has_round = member.order and member.order["verb"] == "run"
        scout = crew.scouts.get(role := member.slot[0], member)
        if crew.shortage or scout is not member:
            member.refusal = crew.shortage.message if crew.shortage else scout.refusal
            return None
        if not (member.supervised or has_round):
            member.refusal = ""
            return None
        if member.create_after > time.monotonic():
            return member.create_after
        if crew.lacks_flavors():
            return time.monotonic() + 0.1
        try:
            await self._prepare(crew, member)
            manifest = self._manifest(crew, member)
            added = (crew.additions or {}).get(role, {})
            placement.lay_over(manifest, added, crew.rooms.get(member.slot, ""))
            if crew.gang and role in crew.plan.training:
                pod_groups.enrol(manifest, crew.gang, crew.owner, role)
            created = await self._add_exactly(crew, member, manifest)
            if (created := created or await self._api.add(PODS, manifest)) is None:
                created = await self._api.get(
                    PODS, crew.owner.namespace, manifest["metadata"]["name"]
                )
            self._cache.put(created)
        except exact_names.NameHeldError as error:
            member.refusal = str(error)
            return time.monotonic() + (_SERVICE_SECONDS if member.refusal else _NAME_SECONDS)
        except ApiError as error:
            if error.code in (0, 409, 429):
                raise
            # Without the pod's name, so that every try gives the same words.
            why = re.sub(r'^\w+ "[^"]*" is (forbidden|invalid): ', "", error.message)
            member.refusal = brief(f"its pod was refused: {why}")
            member.refusals += 1
            crew.scouts.setdefault(role, member)
            # Policies and quotas change, but a template cannot, and nor will the pod's schema.
            if error.code in (400, 422) and _MALFORMED.search(error.message):
                crew.invalid = brief(f"spec.roles.{role}.template: {why}")
            pause = min(0.5 * member.refusals, _MAX_RETRY_SECONDS)
            member.create_after = time.monotonic() + pause
            return member.create_after
        return None

    async def _add_exactly(self, crew: Crew, member: Member, manifest: Json) -> Json | None:
        job = self._job_of(crew.owner.uid)
        if member.inexact or not (
            job and conventions.SERVED in job["metadata"].get("annotations", {})
        ):
            return None
        name = conventions.exact_name(job, *member.slot)
        created = name and await exact_names.create_pod(self._api, manifest, name, self._lost_nodes)
        member.inexact = not created
        return created or None

    async def _prepare(self, crew: Crew, member: Member) -> None:
        """Makes what the pod needs besides itself."""
        owner = crew.owner
        async with crew.preparing:
            if not crew.services and framework_of(crew.job).ssh_folder(crew.job):
                await self._api.add(SECRETS, ssh.secret(owner))
            await self._group(crew)
            for service in services.services(crew.job, owner, member.slot):
                if (name := service["metadata"]["name"]) not in crew.services:
                    await exact_names.create_service(self._api, service)
                    crew.services.add(name)
            if member.supervised and not crew.credential:
                token = secrets.token_hex(32)
                secret = {
                    "metadata": owner.metadata(pod_spec.credential_name(owner, digest(token))),
                    "immutable": True,
                    "stringData": {pod_spec.TOKEN_KEY: token},
                }
                await self._api.add(SECRETS, secret)
                crew.credential = digest(token)

    async def _group(self, crew: Crew) -> None:
        queue = None if crew.status.grant.queue else crew.job.spec.queue
        found = pod_groups.group_of(crew.job, crew.owner, crew.plan, queue)
        if found and found[1] != crew.pod_group:
            gang, group = found
            # Where that scheduler is not installed, the pods are placed one by one.
            with _unless_gone():
                await self._api.apply(gang.resource, group)
                crew.gang = gang
            crew.pod_group = group

    async def ungroup(self, crew: Crew) -> None:
        """Volcano keeps room for a PodGroup even when it has no pods."""
        if found := pod_groups.group_of(crew.job, crew.owner, crew.plan, None):
            try:
                await self._api.delete(found[0].resource, crew.owner.namespace, crew.owner.own_name)
            except ApiError as error:
                if error.code not in (403, 404):
                    raise
            crew.pod_group = None

    def _shunned(self, crew: Crew) -> set[str]:
        return self._lost_nodes.union(crew.status.avoided_nodes or ())

    def _manifest(self, crew: Crew, member: Member) -> Json:
        job, avoid = crew.job, sorted(self._shunned(crew))
        draft = pod_spec.Draft(
            job, crew.owner, member.slot, member.incarnation, self._site, crew.workdir, avoid
        )
        if member.supervised:
            return draft.supervised(self._authority(), crew.credential)
        order, processes = member.order, job.spec.roles[member.slot[0]].processes
        assert order
        known = facts(order["place"], processes, processes, 0)
        values, wiring = {**known, "scratch": "/tmp", "root": "", "store": False}, order["wiring"]
        defaults = filled(wiring["defaults"] | wiring["shell_defaults"], values)
        if processes > 1 and (variable := framework_of(job).processes_variable):
            defaults[variable] = str(processes)
        variables = filled(wiring["variables"], values)
        gated = order["place"]["group_size"] > 1 and not order.get("turn")
        return draft.unwrapped(order["round"], known["rank"], variables, defaults, gated=gated)
