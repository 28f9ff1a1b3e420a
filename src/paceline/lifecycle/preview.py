"""What a job's first round would be, for a dry run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.status import Slot, slot_name
from paceline.api.submission import Requests
from paceline.frameworks import plan_of, wiring_of
from paceline.frameworks.contract import Seat
from paceline.json_types import Json
from paceline.lifecycle.directives import ALONE, places
from paceline.lifecycle.observations import World
from paceline.lifecycle.peers import expected
from paceline.protocol.environment import fill_templates, rank_facts

Variables = dict[str, str]


def preview(
    job: Job,
    host: str,
    env: Mapping[str, str],
    loopback: str | None,
    describe: Callable[[Slot], Json],
) -> list[Json]:
    """Returns each replica as it would start. `describe` gives the back end's part, with `env`."""
    replicas = []
    for slot, defaults, required, files in first_round(job, host, env, loopback):
        replica = {"name": slot_name(slot), "processes": job.spec.roles[slot[0]].processes}
        replica |= (own := describe(slot)) | {"env": defaults | own["env"] | required}
        replicas.append(replica | ({"frameworkFiles": files} if files else {}))
    return replicas


def first_round(
    job: Job, host: str, env: Mapping[str, str], loopback: str | None
) -> Iterator[tuple[Slot, Variables, Variables, dict[str, str]]]:
    """For each replica's first rank: the variables that it gets by default, those that it must
    have, and its framework's files."""
    plan = plan_of(job, Requests())
    helpers = {
        (name, 0): ALONE for name in plan.helpers if pod_of(job, name).command or not loopback
    }
    world = World(plan, {}, 0)
    peers = [replace(peer, training=True) for peer in expected(world, lambda _: host).values()]
    for (role, index), place in (helpers | places(world, plan.desired)).items():
        seat = Seat(job, "UID", role, index, 1, host, 0, env, loopback, peers=peers)
        wiring = wiring_of(seat)
        processes = plan.roles[role].processes
        values = {**rank_facts(place, processes, processes, 0), "scratch": "SCRATCH"}
        values["root"] = "SCRATCH/root" if loopback else ""
        values["store"] = wiring["wants_store"]
        defaults = wiring["defaults"] | (wiring["crowded_defaults"] if processes > 1 else {})
        unset = {name: value for name, value in defaults.items() if name not in env}
        files = fill_templates(wiring.get("files", {}), values)
        yield (
            (role, index),
            fill_templates(unset, values),
            fill_templates(wiring["variables"], values),
            files,
        )
