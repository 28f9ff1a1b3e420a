"""Computes the environment of a job's first round, for a dry run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.status import Slot, slot_name
from paceline.api.submission import Requests
from paceline.frameworks import framework_env_of, plan_of
from paceline.frameworks.contract import ReplicaContext, RuntimeTraits
from paceline.json_types import Json
from paceline.lifecycle.inputs import DecisionInput
from paceline.lifecycle.rounds.ranks import ALONE, expected_peers, expected_places
from paceline.protocol.environment import fill_templates, rank_facts

Variables = dict[str, str]


def preview(
    job: Job,
    host: str,
    env: Mapping[str, str],
    runtime: RuntimeTraits,
    describe: Callable[[Slot], Json],
) -> list[Json]:
    """Returns each replica as it would start. `describe` gives the back end's part, with `env`."""
    replicas = []
    for slot, defaults, required, files in first_round(job, host, env, runtime):
        replica = {"name": slot_name(slot), "processes": job.spec.roles[slot[0]].processes}
        replica |= (own := describe(slot)) | {"env": defaults | own["env"] | required}
        replicas.append(replica | ({"frameworkFiles": files} if files else {}))
    return replicas


def first_round(
    job: Job, host: str, env: Mapping[str, str], runtime: RuntimeTraits
) -> Iterator[tuple[Slot, Variables, Variables, dict[str, str]]]:
    """Yields each slot with its first rank's default variables, required variables and files."""
    plan = plan_of(job, Requests())
    helpers = {(n, 0): ALONE for n in plan.helpers if pod_of(job, n).command or runtime.containers}
    inputs = DecisionInput(plan, {}, 0)
    peers = [replace(p, training=True) for p in expected_peers(inputs, lambda _: host).values()]
    for slot, place in (helpers | expected_places(inputs, plan.desired)).items():
        context = ReplicaContext(job, "UID", *slot, 1, host, 0, env, runtime, peers=peers)
        given, processes = framework_env_of(context), plan.roles[slot[0]].processes
        values = {**rank_facts(place, processes, processes, 0), "scratch": "SCRATCH"}
        values["root"] = "" if runtime.containers else "SCRATCH/root"
        values["store"] = given["wants_store"]
        defaults = given["defaults"] | (given["crowded_defaults"] if processes > 1 else {})
        unset = {name: value for name, value in defaults.items() if name not in env}
        files = fill_templates(given.get("files", {}), values)
        yield slot, fill_templates(unset, values), fill_templates(given["variables"], values), files
