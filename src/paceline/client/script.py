"""Makes a job from a torchrun command line. Raises InputError or TorchrunError."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Callable

from paceline.client.base import Job
from paceline.errors import InputError
from paceline.json_types import Json
from paceline.protocol.commands.multi_node import (
    NodeOptions,
    check_nodes,
    check_started_once,
    node_options,
)
from paceline.protocol.commands.torchrun import Torchrun

GPU = "nvidia.com/gpu"


def role_here(call: Torchrun, workdir: str | None, machine_gpus: Callable[[], int]) -> Json:
    """Returns the role for replicas that share this machine."""
    check_call(call, node_options(call, os.environ))
    check_present(call, workdir or "")
    most = call.nodes()[1]
    by_device = call.flags.get("nproc-per-node") in ("auto", "gpu")
    gpus = _visible_gpus(machine_gpus()) if by_device else 0
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Replicas share this machine, so its devices are divided among them.
    processes = call.processes(gpus and max(gpus // most, 1), max((cpus or 1) // most, 1))
    return role_of(call, processes, _python())


def role_of(call: Torchrun, processes: int | None, python: str) -> Json:
    least, most = call.nodes()
    return {
        "replicas": least,
        "minReplicas": least,
        "maxReplicas": most,
        "processes": processes or 1,
        "command": [
            word.replace("${local_rank}", "$(LOCAL_RANK)") for word in call.program(python)
        ],
    }


def job_of(call: Torchrun, role: Json, name: str | None, namespace: str) -> Job:
    spec: Json = {"framework": "pytorch", "roles": {"worker": role}}
    if (limit := call.max_restarts()) is not None:
        spec["runPolicy"] = {"backoffLimit": limit}
    metadata = {"name": name} if name is not None else {"generateName": _stem(call.target[0]) + "-"}
    metadata["namespace"] = namespace
    return {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": metadata,
        "spec": spec,
    }


def _visible_gpus(present: int) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, len(re.findall(r"(?:^|,) *\w", visible)))


def check_call(call: Torchrun, nodes: NodeOptions) -> None:
    """Refuses a command line that spans machines, or whose script is certainly not a script."""
    check_started_once(os.environ)
    check_nodes(nodes, {"replicas": 1, "elastic_nodes": False})
    target = call.target[0]
    if "no-python" not in call.flags and "module" not in call.flags:
        if target.endswith((".yaml", ".yml", ".json")):
            raise InputError(f"{target} is not a script; use `paceline run -f {target}`")
        if re.fullmatch(r"python[\d.]*", target) and not os.path.exists(target):
            raise InputError(f"the script {target} does not exist; leave out python")


def check_present(call: Torchrun, directory: str) -> None:
    target = call.target[0]
    path, where = os.path.join(directory, target), f" in --workdir {directory}" if directory else ""
    if "no-python" in call.flags:
        if not shutil.which(path if "/" in target else target):
            found = os.path.isfile(path) and "/" in target
            problem = "is not executable" if found else "was not found"
            raise InputError(f"the command {target} {problem}{where}")
    elif "module" not in call.flags and not os.path.exists(path):
        hint = "; for a command, add --no-python" if shutil.which(target) else ""
        raise InputError(f"the script {target} does not exist{where}{hint}")


def _python() -> str:
    """Returns the user's interpreter, which may differ from ours."""
    if chosen := os.environ.get("PYTHON_EXEC"):
        if not shutil.which(chosen):
            raise InputError(
                f"PYTHON_EXEC names {chosen}, which was not found; correct or unset it"
            )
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
