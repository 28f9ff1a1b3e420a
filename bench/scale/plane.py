"""A real API server with Paceline's definitions and fake nodes, and the operator as a process."""

import asyncio
import base64
import contextlib
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import TypeVar

import psutil
import yaml

from paceline.json_types import Json
from paceline.kube.api import Api
from paceline.kube.resources import NAMESPACES, NODES, PODS

T = TypeVar("T")
CONTEXT, HOME, IMAGE = "local", "paceline-system", "localhost/paceline:absent"
PODS_A_NODE = 8
CONNECTIONS = 32
_PATIENCE_SECONDS = 600.0
_WRITE = re.compile(
    r'^apiserver_request_total\{.*,resource="(\w+)",.*subresource="(\w*)",'
    r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$',
    re.MULTILINE,
)
# The operator has no right to these, which the control plane writes by itself.
_NOT_OURS = ("endpoints", "endpointslices", "serviceaccounts", "flowschemas")
# In a mount namespace of its own, it finds its service account where a pod would.
_AS_IN_A_POD = """mount -t tmpfs tmpfs /run && mkdir -p /run/secrets/kubernetes.io &&
cp -r "$0" /run/secrets/kubernetes.io/serviceaccount && exec "$@" """


def kubectl(*words: str, given: str | None = None) -> str:
    command = ["kubectl", *words]
    return subprocess.run(
        command, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


async def each(
    act: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int = CONNECTIONS
) -> None:
    left = iter(items)

    async def work() -> None:
        for item in left:
            await act(item)

    await asyncio.gather(*(work() for _ in range(at_once)))


async def until(what: str, holds: Callable[[], Awaitable[object]], every: float = 0.1) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not await holds():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}")
        await asyncio.sleep(every)


async def writes() -> Counter[str]:
    """Returns the writes so far by kind, as the API server has counted them."""
    counted: Counter[str] = Counter()
    text = await asyncio.to_thread(kubectl, "get", "--raw", "/metrics")
    for kind, part, count in _WRITE.findall(text):
        if kind not in _NOT_OURS:
            counted[f"{kind}/{part}" if part else kind] += int(float(count))
    return counted


def processor_seconds(folder: Path) -> dict[str, float]:
    """Returns the CPU time so far of each program of the control plane in `folder`."""
    pids = {each.name: each.read_text().split()[0] for each in (folder / "state/pids").iterdir()}
    return {name: sum(psutil.Process(int(pid)).cpu_times()[:2]) for name, pid in pids.items()}


def install() -> None:
    command = [sys.executable, "-m", "paceline", "install", "--dry-run", "--image", IMAGE]
    objects = yaml.safe_load_all(subprocess.check_output(command))
    items = [obj for obj in objects if obj["kind"] != "Deployment"]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    kubectl("create", "-f", "-", given=listed)
    kubectl("wait", "--for", "condition=Established", "crd", "--all")


async def add_namespace(api: Api, name: str) -> None:
    await api.create(NAMESPACES, {"metadata": {"name": name}})
    kubectl("wait", "--for", "create", "-n", name, "serviceaccount/default")


async def add_nodes(api: Api, count: int) -> None:
    room = {"cpu": "96", "memory": "1Ti", "pods": "110", "nvidia.com/gpu": str(PODS_A_NODE)}
    ready = {"type": "Ready", "status": "True"}

    async def add(number: int) -> None:
        status = {"capacity": room, "allocatable": room, "conditions": [ready]}
        await api.create(NODES, {"metadata": {"name": f"node-{number}"}, "status": status})

    await each(add, range(count))


class Operator:
    def __init__(self, server: str, folder: Path) -> None:
        self.peak = 0  # bytes, over all of its restarts
        self._folder, account = folder, folder / "account"
        host, port = server.removeprefix("https://").split(":")
        self._env = {
            "PATH": "/usr/bin:/bin",
            "KUBERNETES_SERVICE_HOST": host,
            "KUBERNETES_SERVICE_PORT": port,
            "POD_NAMESPACE": HOME,
            "POD_NAME": "operator",
        }
        path = "jsonpath={.clusters[0].cluster.certificate-authority-data}"
        authority = kubectl("config", "view", "--flatten", "-o", path)
        account.mkdir()
        (account / "ca.crt").write_bytes(base64.b64decode(authority))
        (account / "namespace").write_text(HOME)
        (account / "token").write_text(kubectl("create", "token", "-n", HOME, "paceline"))

    def start(self) -> None:
        own = ["unshare", "--mount", "sh", "-c", _AS_IN_A_POD, str(self._folder / "account")]
        own += ["setpriv", "--pdeathsig", "KILL"]  # however the benchmark ends
        command = [*own, sys.executable, "-m", "paceline", "operator", "--image", IMAGE]
        with open(self._folder / "operator.log", "a") as log:
            # A separate session gets a separate share of the CPU, as a pod does.
            self._process = psutil.Popen(
                command, env=self._env, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self) -> None:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        found = re.search(r"VmHWM:\s+(\d+) kB", status)
        assert found, f"the operator has ended; see {self._folder}/operator.log"
        self.peak = max(self.peak, int(found[1]) * 1024)
        self._process.kill()
        self._process.wait()

    @property
    def processor_seconds(self) -> float:
        return float(sum(self._process.cpu_times()[:2]))


class Admin(Api):
    async def count_pods(self, namespace: str) -> int:
        """Counts the pods with one request, because a watch would use too much CPU."""
        page = await self._call("GET", PODS.path(namespace), {"limit": "1"}, None)
        return len(page["items"]) + int(page["metadata"].get("remainingItemCount", 0))


@contextlib.asynccontextmanager
async def connected() -> AsyncIterator[Admin]:
    api = await Admin.connect(CONTEXT, rate=None)
    try:
        yield api
    finally:
        await api.close()


def job(name: str, namespace: str, replicas: int) -> Json:
    worker = {
        "replicas": replicas,
        "image": "example/train:1",
        "command": ["python", "train.py"],
        "resources": {"cpu": 8, "memory": "64Gi", "nvidia.com/gpu": 1},
        # At its default rate, Kubernetes' own scheduler would be all that is measured.
        "template": {"spec": {"schedulerName": "stand-in"}},
    }
    spec = {"roles": {"worker": worker}, "runPolicy": {"backoffLimit": -1}}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": spec}
