"""Installs or upgrades, and waits until the operator is ready."""

from collections.abc import Callable

from paceline.errors import InputError, PacelineError
from paceline.formats.integrations.kinds import ET, JOB_KINDS, KINDS
from paceline.installation import inventory
from paceline.installation.inventory import DEPLOYMENTS, RESOURCES, key_of
from paceline.installation.manifests import secret_policy
from paceline.installation.manifests.names import INSTALLED, NAME
from paceline.installation.manifests.objects import namespace_object, objects
from paceline.installation.settings import with_defaults
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import DEFINITIONS, NAMESPACES, SECRETS, condition

_STARTING = "its pods are starting"


async def install(
    api: Api, namespace: str, chosen: Json, *, timeout: float, warn: Callable[[str], None]
) -> None:
    chosen, theirs = await _without_foreign_crds(api, with_defaults(chosen), warn)
    wanted = [obj for obj in objects(namespace, chosen) if obj["metadata"]["name"] not in theirs]
    watched = chosen.get("watchNamespaces", [])
    await inventory.refuse_other_installation(api, namespace, "use `helm upgrade`")
    kinds = [each["kind"] for each in await api.discover(secret_policy.GROUP_VERSION)]
    if "ValidatingAdmissionPolicy" not in kinds:
        raise PacelineError(
            "the cluster has no ValidatingAdmissionPolicy, which limits users to the Secrets of "
            "jobs; upgrade the cluster to Kubernetes 1.30 or newer"
        )
    for name in watched:
        if name != namespace and not await api.find(NAMESPACES, None, name):
            raise InputError(f"cannot watch {name}: there is no such namespace; create it first")
    await _make_namespace(api, namespace)
    for name in chosen.get("imagePullSecrets", []):
        for needing in dict.fromkeys([namespace, *watched]):
            if not await api.find(SECRETS, needing, name):
                warn(f"the pull secret {name} is not in the namespace {needing}")

    await _apply(api, wanted, dry_run=True)  # so that what the cluster refuses changes nothing
    definitions = [obj for obj in wanted if obj["kind"] == DEFINITIONS.kind]
    await _apply(api, definitions)
    for definition in definitions:
        await _await_definition(api, definition["metadata"]["name"], timeout)
    await _apply(api, wanted[len(definitions) :])
    await _await_operator(api, namespace, timeout, warn)

    # Only now, because the old operator needs its rights until the new one has taken over.
    kept = {(obj["kind"], *key_of(obj)) for obj in wanted}
    for obj in await inventory.parts(api):
        if (obj["kind"], *key_of(obj)) not in kept:
            await inventory.remove(api, RESOURCES[obj["kind"]], *key_of(obj))
    if watched:
        await _release_unwatched(api, watched, warn)
    for kind, found in (await inventory.served(api)).items():
        live = inventory.unfinished(found) if kind in JOB_KINDS else []
        if live and kind.group not in chosen["serve"]:
            warn(
                f"{kind.group} is not served, so edits to these {kind.name} objects are "
                f"ignored and their status is not updated, but their jobs continue: "
                f"{inventory.names_of(live)}"
            )


async def _without_foreign_crds(
    api: Api, chosen: Json, warn: Callable[[str], None]
) -> tuple[Json, set[str]]:
    """Returns the settings without foreign groups, and the names of other foreign CRDs."""
    groups = chosen["serve"]
    if (chosen["etOperatorKinds"] or ET in groups) and (
        found := await inventory.foreign_definitions(api)
    ):
        warn(
            f"someone else has installed {inventory.names_of(found)}, so all kinds of {ET} are "
            "left to et-operator; `paceline apply` still accepts them"
        )
        chosen, groups = chosen | {"etOperatorKinds": False}, [g for g in groups if g != ET]
    kinds = [kind for kind in KINDS if kind.group in groups]
    if found := await inventory.foreign_definitions(api, [kind.definition for kind in kinds]):
        warn(
            f"someone else has installed {inventory.names_of(found)}, so Paceline does "
            "not change or serve them; `paceline apply` still accepts such files"
        )
    theirs = {each["metadata"]["name"] for each in found}
    left = {kind.group for kind in kinds if kind.definition not in theirs}
    return chosen | {"serve": [group for group in groups if group in left]}, theirs


async def _make_namespace(api: Api, name: str) -> None:
    found = await api.find(NAMESPACES, None, name)
    if found is None:
        made = namespace_object(name)
        # Only a namespace that we created gets the label, and only such a namespace is deleted.
        made["metadata"]["labels"] = {INSTALLED: "true"}
        await api.apply(NAMESPACES, made)
    elif "deletionTimestamp" in found["metadata"]:
        raise PacelineError(f"the namespace {name} is being deleted; try again when it is gone")


async def _apply(api: Api, wanted: list[Json], *, dry_run: bool = False) -> None:
    for obj in wanted:
        try:
            await api.apply(RESOURCES[obj["kind"]], obj, dry_run=dry_run)
        except ApiError as error:
            # A binding can only be checked against a role that exists, which a dry run's does not.
            if dry_run and error.code == 404:
                continue
            kind = InputError if error.code == 422 else PacelineError
            what = f"{obj['kind']} {obj['metadata']['name']}"
            raise kind(f"cannot apply the {what}: {error}") from None


async def _await_definition(api: Api, name: str, timeout: float) -> None:
    async for _ in inventory.polls(timeout):
        found = await api.get(DEFINITIONS, None, name)
        if "deletionTimestamp" in found["metadata"]:
            raise PacelineError(f"{name} is being deleted; run `paceline uninstall` to finish that")
        if condition(found, "Established"):
            return
    why = condition(found, "NamesAccepted", "False").get("message", "it is not established")
    raise PacelineError(f"the cluster does not serve {name} after {timeout:g} s: {why}")


async def _await_operator(
    api: Api, namespace: str, timeout: float, warn: Callable[[str], None]
) -> None:
    said = {_STARTING}
    async for passed in inventory.polls(timeout):
        deployment = await api.get(DEPLOYMENTS, namespace, NAME)
        if _rolled_out(deployment):
            return
        why = _obstacle(deployment, await inventory.operator_pods(api, namespace))
        if passed > 10 and why not in said:  # an earlier problem is likely to go away
            said.add(why)
            warn(f"still waiting for the operator: {why}")
    raise PacelineError(
        f"the operator is not ready after {timeout:g} s: {why}\n"
        "fix that and run this command again, or undo it with `paceline uninstall`"
    )


def _rolled_out(deployment: Json) -> bool:
    status = deployment.get("status", {})
    return status.get("observedGeneration", 0) >= deployment["metadata"]["generation"] and all(
        status.get(count) == deployment["spec"]["replicas"]
        for count in ("replicas", "updatedReplicas", "availableReplicas")
    )


def _obstacle(deployment: Json, pods: list[Json]) -> str:
    if refusal := condition(deployment, "ReplicaFailure").get("message"):
        return str(refusal)
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], reverse=True):
        if "deletionTimestamp" not in pod["metadata"] and (problem := _pod_problem(pod)):
            return f"pod {pod['metadata']['name']} {problem}"
    return _STARTING


def _pod_problem(pod: Json) -> str | None:
    if condition(pod, "Ready"):
        return None
    if scheduled := condition(pod, "PodScheduled", "False"):
        return f"fits on no node: {scheduled.get('message')}"
    for container in pod["status"].get("containerStatuses", []):
        state = container["state"]
        if ended := state.get("terminated") or container["lastState"].get("terminated"):
            lines = ended.get("message", "").strip().splitlines() or [ended.get("reason")]
            return f"exited with code {ended['exitCode']}: {lines[-1]}"
        if "message" in state.get("waiting", {}):
            return f"cannot start: {state['waiting'].get('reason')}: {state['waiting']['message']}"
        if "running" in state:
            return "is running but not ready; see its log"
    return None


async def _release_unwatched(api: Api, watched: list[str], warn: Callable[[str], None]) -> None:
    def outside(found: list[Json]) -> list[Json]:
        return [obj for obj in found if obj["metadata"]["namespace"] not in watched]

    await inventory.remove_finalizers(api, outside(await inventory.job_pods(api)))
    if left := outside(inventory.unfinished(await inventory.jobs(api))):
        names = inventory.names_of(left)
        warn(f"no operator manages these jobs in unwatched namespaces: {names}")
