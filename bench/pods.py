"""Lets pods run this machine's Python, so that no image with PyTorch has to be built."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

_ROOT = Path(__file__).parents[1]
_IMAGE = os.environ.get("PACELINE_TEST_HOST_IMAGE", "localhost/host:local")
_HOST_ROOT = os.environ.get("PACELINE_TEST_HOST_ROOT", "")  # where nodes see this machine's files


def with_this_machine(
    job: dict[str, Any], folder: Path, env: Mapping[str, str], also: Sequence[Path] = ()
) -> dict[str, Any]:
    """Gives each role without an image this machine's programs, and `folder` to work in."""
    job = copy.deepcopy(job)
    paths = {"/usr", sys.base_prefix, sys.prefix, _ROOT / "tests", _ROOT / "examples", folder}
    named = {f"host-{at}": path for at, path in enumerate(sorted(map(str, {*paths, *also})))}
    env = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", **env}
    for role in job.get("spec", {}).get("roles", {}).values():
        if "image" in role:
            continue
        pod = role.setdefault("template", {}).setdefault("spec", {})
        pod.setdefault("volumes", []).extend(
            {"name": name, "hostPath": {"path": _HOST_ROOT + path}} for name, path in named.items()
        )
        pod.setdefault("containers", [{"name": "main"}])
        for container in [*pod.get("initContainers", []), *pod["containers"]]:
            container |= {"image": _IMAGE, "workingDir": str(folder)}
            container.setdefault("env", []).extend(
                {"name": name, "value": value} for name, value in env.items()
            )
            container.setdefault("volumeMounts", []).extend(
                {"name": name, "mountPath": path, "readOnly": path != str(folder)}
                for name, path in named.items()
            )
    return job


def known_inside_as(pid: int) -> Iterator[psutil.Process]:
    """Yields the processes that have this id in their own container."""
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, IndexError):
            ids = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2]
            if int(ids.partition("\n")[0].split()[-1]) == pid:
                yield process
