"""Builds the environment of one process from the templates in a `FrameworkEnv`."""

from collections.abc import Mapping

from .messages import FrameworkEnv, Order, Place, Setup

_STARTUP = "pinned-code"


def rank_facts(place: Place, planned: int, actual: int, local_rank: int) -> dict[str, int]:
    """Gives a rank's numbers. `actual` is not `planned` where torchrun's flags set the count."""
    first_rank, world_size = place["first_rank"], place["world_size"]
    if actual != planned:
        # torchrun demands the same number of ranks on every node, so each can work this out alone.
        first_rank, world_size = place["group_rank"] * actual, place["group_size"] * actual
    return {
        "rank": first_rank + local_rank,
        "world_size": world_size,
        "local_rank": local_rank,
        "local_size": actual,
        "group_rank": place["group_rank"],
        "group_size": place["group_size"],
    }


def fill_templates(templates: Mapping[str, str], values: Mapping[str, object]) -> dict[str, str]:
    return {name: template.format_map(values) for name, template in templates.items()}


def path_facts(setup: Setup) -> dict[str, str]:
    return {"scratch": setup["scratch"], "root": setup.get("root", "")}


def environment(
    base: Mapping[str, str], order: Order, known: Mapping[str, int], setup: Setup, *, python: bool
) -> dict[str, str]:
    wiring = order["wiring"]
    values = {**known, **path_facts(setup), "store": python and wiring["wants_store"]}
    env = {
        "PYTHONFAULTHANDLER": "1",  # so that a crash in native code says where it happened
        **fill_templates(wiring["defaults"], values),
        **fill_templates(wiring["crowded_defaults"] if known["local_size"] > 1 else {}, values),
        **fill_templates({} if python else wiring["shell_defaults"], values),
        **base,
        **fill_templates(wiring["variables"], values),
    }
    return _with_library(env, setup, wiring)


def library_dir(setup: Setup) -> str:
    return f"{setup['scratch']}/python"


def startup_dir(setup: Setup) -> str:
    """Returns the directory of our `sitecustomize`, which must come before the user's own."""
    return f"{setup['scratch']}/{_STARTUP}"


def without_startup(path: str) -> str:
    """Removes our directory from a PYTHONPATH that a job has inherited from another job."""
    return ":".join(entry for entry in path.split(":") if not entry.endswith(f"/{_STARTUP}"))


def _with_library(env: dict[str, str], setup: Setup, wiring: FrameworkEnv) -> dict[str, str]:
    ours, theirs = library_dir(setup), without_startup(env.get("PYTHONPATH", ""))
    # Some launchers copy their variables over their hosts', which may have a path of their own.
    spreads = setup.get("duty") == "launcher" and wiring["relay"]["withheld"]
    if spreads and not theirs:
        return env
    entries = [startup_dir(setup), theirs, "" if ours in theirs.split(":") else ours]
    return env | {"PYTHONPATH": ":".join(filter(None, entries))}


def replica_environment(setup: Setup, order: Order) -> dict[str, str]:
    """Builds the environment of a command that runs once in the replica and is not a rank."""
    known = rank_facts(order["place"], setup["processes"], setup["processes"], 0)
    return environment(setup["main"]["env"], order, known, setup, python=False)
