"""Says why a job cannot recover in place. An empty string means that nothing stands in the way."""

from __future__ import annotations

import contextlib
import os

from torch import distributed

from ..objects.registry import Registry, WholeTrainer
from . import startup
from .membership import client


def report(obstacle: str) -> None:
    """Tells the supervisor that a fault must restart the round."""
    if is_started_by_supervisor():
        with contextlib.suppress(KeyError, OSError):  # a job needs no supervisor to train
            client().report(stage="training", obstacle=obstacle)


def is_started_by_supervisor() -> bool:
    """Returns False for a rank that the script has started itself, as with `mp.spawn`."""
    given = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not _has_group():
        return given[1] == "1"
    return given == (str(distributed.get_rank()), str(distributed.get_world_size()))


def of_objects(registry: Registry) -> str:
    if registry.of_kind(WholeTrainer):
        return "a Lightning Trainer recovers by a restart"
    if not _has_group():
        return "the script has no process group"
    if len(registry.samplers) != 1:
        return "State has no Sampler, or more than one"
    if registry.is_sharded:
        return "the state is sharded"
    return startup.unsupported()


def _has_group() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def of_group(own_groups: int) -> str:
    """`own_groups` is the number of groups that this library has made."""
    c10d = distributed.distributed_c10d
    kinds = set(backends().values())
    try:
        if not is_started_by_supervisor() or client().latest.size != distributed.get_world_size():
            return "the script starts or numbers its ranks itself"
    except (KeyError, OSError):
        return "a rank cannot reach its supervisor"
    if c10d._default_pg_init_method is None:
        return "the script gives init_process_group a store of its own"
    if len(c10d._world.pg_map) > 1 + own_groups:
        return "the script has more than one process group"
    if others := kinds - {"gloo", "nccl"}:
        return f"the process group uses {min(others)}"
    return ""


def backends() -> dict[str, str]:
    """Returns the default group's back end for each type of device."""
    return dict(each.split(":") for each in distributed.get_backend_config().split(","))
