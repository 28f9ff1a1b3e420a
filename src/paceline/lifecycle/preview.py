"""What a job's first round would be, for a dry run."""

from collections.abc import Iterator, Mapping

from paceline.api.manifest import Job
from paceline.api.status import Slot
from paceline.api.submission import Requests
from paceline.frameworks import framework_of, plan_of
from paceline.frameworks.contract import Seat
from paceline.lifecycle.directives import places
from paceline.lifecycle.observations import World
from paceline.supervisor.environment import facts, filled

Variables = dict[str, str]


def first_round(
    job: Job, host: str, env: Mapping[str, str], loopback: str | None
) -> Iterator[tuple[Slot, Variables, Variables]]:
    """For each replica's first rank: the variables that it gets by default, and those it must."""
    plan = plan_of(job, Requests())
    slots = {(name, index) for name, role in plan.roles.items() for index in range(role.desired)}
    for (role, index), place in places(World(plan, {}, 0), slots).items():
        wiring = framework_of(job).wire(Seat(job, "UID", role, index, 1, host, 0, env, loopback))
        processes = plan.roles[role].processes
        values = {**facts(place, processes, processes, 0), "scratch": "SCRATCH"}
        values["store"] = wiring["wants_store"]
        defaults = wiring["defaults"] | (wiring["crowded_defaults"] if processes > 1 else {})
        unset = {name: value for name, value in defaults.items() if name not in env}
        yield (role, index), filled(unset, values), filled(wiring["variables"], values)
