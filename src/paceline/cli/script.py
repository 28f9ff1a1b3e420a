"""Makes a job of a torchrun command line."""

import importlib.util
import os
import re
import shutil
import sys
from typing import Any

from paceline.client.jobs import Client, Job
from paceline.errors import InputError
from paceline.supervisor.torchrun import Torchrun

_GPU = "nvidia.com/gpu"


def job_of(call: Torchrun, name: str | None, client: Client) -> Job:
    """Raises InputError or TorchrunError."""
    _check_target(call)
    least, most = call.nodes()
    by_device = call.flags.get("nproc-per-node") in ("auto", "gpu")
    gpus = _count_gpus(client) if by_device else 0
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    role = {
        "replicas": least,
        "minReplicas": least,
        "maxReplicas": most,
        # Replicas share this machine, so its devices are divided among them.
        "processes": call.processes(gpus and max(gpus // most, 1), max((cpus or 1) // most, 1))
        or 1,
        "command": [
            word.replace("${local_rank}", "$(LOCAL_RANK)") for word in call.program(_python())
        ],
    }
    spec: dict[str, Any] = {"framework": "pytorch", "roles": {"worker": role}}
    if (limit := call.max_restarts()) is not None:
        spec["runPolicy"] = {"backoffLimit": limit}
    metadata = {"name": name} if name is not None else {"generateName": _stem(call.target[0]) + "-"}
    metadata["namespace"] = client.namespace
    return {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": metadata,
        "spec": spec,
    }


def _count_gpus(client: Client) -> int:
    present = int(client.transport.call("status")["capacity"].get(_GPU, 0))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, len(re.findall(r"(?:^|,) *\w", visible)))


def _check_target(call: Torchrun) -> None:
    target = call.target[0]
    if "no-python" in call.flags:
        if not shutil.which(target):
            problem = (
                "is not executable" if os.path.isfile(target) and "/" in target else "was not found"
            )
            raise InputError(f"the command {target} {problem}")
    elif "module" not in call.flags:
        if target.endswith((".yaml", ".yml", ".json")):
            raise InputError(f"{target} is not a script; use `paceline run -f {target}`")
        if not os.path.exists(target):
            hint = "; for a command, add --no-python" if shutil.which(target) else ""
            hint = "; leave out python" if target.startswith("python") else hint
            raise InputError(f"the script {target} does not exist{hint}")


def _python() -> str:
    """The user's own, which need not be ours."""
    if chosen := os.environ.get("PYTHON_EXEC"):
        return chosen
    # `.venv/bin/paceline`, like `.venv/bin/torchrun`, means that environment, active or not.
    found = shutil.which("paceline")
    called_by_path = not found or os.path.realpath(found) != os.path.realpath(sys.argv[0])
    if called_by_path and importlib.util.find_spec("torch"):
        return sys.executable
    return next(filter(shutil.which, ["python", "python3"]), sys.executable)


def _stem(target: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", os.path.basename(target).removesuffix(".py").lower())
    return words.lstrip("0123456789-")[:40].strip("-") or "job"
