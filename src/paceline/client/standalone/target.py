"""What a job inherits from the command that submits it."""

import os
import resource
from collections.abc import Sequence
from typing import Any

from paceline.errors import InputError

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_") and name != "RLIMIT_OFILE"]


def surroundings(
    context: str | None, workdir: str | None, mounts: Sequence[str], ignore_resources: bool = False
) -> dict[str, Any]:
    """For a cluster, only the code. Otherwise the fields of an `api.submission.Submission`."""
    if workdir is not None and not os.path.isdir(workdir):
        raise InputError(f"--workdir {workdir}: there is no such folder")
    if not context:
        return _local(workdir, mounts, ignore_resources)
    for given, flag, instead in [
        (mounts, "--mount", "give the role's template a volume"),
        (ignore_resources, "--ignore-resources", "ask for less in the manifest"),
    ]:
        if given:
            raise InputError(f"{flag} is for jobs on this machine; on a cluster, {instead}")
    from paceline.client.kubernetes.archive import pack

    return {"archive": pack(workdir) if workdir else None}


def _local(workdir: str | None, mounts: Sequence[str], ignore_resources: bool) -> dict[str, Any]:
    try:
        cwd = os.path.realpath(workdir) if workdir else os.getcwd()
    except FileNotFoundError:
        raise InputError("the current folder has been removed; change to another") from None
    env = {name: value for name, value in os.environ.items() if name}
    umask = os.umask(0o077)  # which is what another thread's file gets meanwhile
    os.umask(umask)
    inherited: dict[str, Any] = {
        "umask": umask,
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "limits": {name: resource.getrlimit(getattr(resource, name))[0] for name in _LIMITS},
    }
    if hasattr(os, "sched_getaffinity"):
        inherited["cpus"] = sorted(os.sched_getaffinity(0))
    return {
        "cwd": cwd,
        "env": env | {"PWD": cwd} if workdir else env,
        "inherited": inherited,
        "mounts": dict(map(_mount, mounts)),
        "ignore_resources": ignore_resources,
    }


def _mount(text: str) -> tuple[str, str]:
    inside, _, local = text.partition("=")
    if not inside.startswith("/") or not inside.strip("/") or not local:
        raise InputError(f"--mount {text}: write PATH=DIR with an absolute PATH, like /data=./data")
    if not os.path.exists(local := os.path.abspath(os.path.expanduser(local))):
        raise InputError(f"--mount {text}: {local} does not exist")
    return os.path.normpath(inside), local
