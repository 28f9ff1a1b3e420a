"""A run on the two nodes of `tools/cluster`, with the operator installed on node-1."""

import contextlib
import ctypes
import json
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import paceline
from bench.pods import with_this_machine
from chaos import disk, processes
from chaos.backend import Backend
from chaos.invariants import FINAL, Json
from chaos.waiting import TIMEOUT_SECONDS, until
from chaos.wrapper import INSIDE

CLUSTER_COMMAND = "PACELINE_TEST_CLUSTER"  # the command that reaches tools/cluster
NODES = (1, 2)
_OPERATOR = ("-n", "paceline-system", "deployment/paceline")
# The C library wraps neither call everywhere. Their numbers are the same on every architecture.
_OPEN_TREE, _CLONE, _HERE = 428, 1, -100
_MOVE_MOUNT = """
import ctypes, sys
call = ctypes.CDLL(None, use_errno=True).syscall
if call(429, int(sys.argv[1]), b"", -100, sys.argv[2].encode(), 4):
    raise OSError(ctypes.get_errno(), "cannot mount the disk")
"""


class ClusterBackend(Backend):
    on_cluster = True
    device = "example.com/stand-in"

    def __init__(self, directory: Path, context: str) -> None:
        super().__init__(directory)
        self._context, self._namespace = context, f"chaos-{os.urandom(4).hex()}"

    def control(self, *words: object, keep: tuple[int, ...] = ()) -> None:
        command = [*shlex.split(os.environ[CLUSTER_COMMAND]), *map(str, words)]
        subprocess.run(command, check=True, pass_fds=keep, timeout=TIMEOUT_SECONDS)

    def kubectl(self, *words: str) -> str:
        """Runs kubectl, and retries while the API server is down."""
        command = ["kubectl", "--context", self._context, "-n", self._namespace, *words]

        def attempt() -> list[str]:
            done = subprocess.run(
                command, capture_output=True, text=True, check=False, timeout=TIMEOUT_SECONDS
            )
            return [] if done.returncode else [done.stdout]

        return until(attempt, f"`{shlex.join(command)}` to succeed")[0]

    @contextlib.contextmanager
    def set_up(self, devices: int) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(disk.mounted(self.disk))
            for node in NODES:
                self._share_disk(node)
                undo.callback(self.control, "node", node, "run", "umount", "--lazy", self.disk)
                self._declare(node, str(devices))
                undo.callback(self._declare, node, None)
            self.kubectl("create", "namespace", self._namespace)
            undo.callback(self.kubectl, "delete", "namespace", self._namespace, "--wait=false")
            undo.enter_context(self._wrapped_operator())
            client = paceline.Client(
                context=self._context, namespace=self._namespace, on_warning=self.note_warning
            )
            self.client = undo.enter_context(client)
            yield

    def adapt(self, manifest: Json) -> Json:
        # A mount below a volume is not always seen through it, so the disk is a volume too.
        job = with_this_machine(manifest, self.directory, {}, [INSIDE, self.disk])
        pod = job["spec"]["roles"]["worker"]["template"]["spec"]
        for mount in pod["containers"][0]["volumeMounts"]:
            mount["readOnly"] &= mount["mountPath"] != str(self.disk)
        return job

    def pods(self, uid: str) -> list[Json]:
        listing = self.kubectl("get", "pods", "-l", f"paceline.dev/uid={uid}", "-o", "json")
        return list(json.loads(listing)["items"])

    def held_by(self, uid: str) -> list[str]:
        live = (pod for pod in self.pods(uid) if pod["status"]["phase"] not in FINAL)
        return [f"pod {pod['metadata']['name']}" for pod in live]

    def leftovers(self) -> list[str]:
        kinds = "pods,services,secrets,configmaps"
        objects = self.kubectl("get", kinds, "-l", "paceline.dev/uid", "-o", "name").split()
        return objects + [
            f"process {processes.describe(p)}" for p in self.job_processes(self.directory)
        ]

    def reaches(self, node: int) -> bool:
        address = "jsonpath={.status.addresses[0].address}"
        kubelet = self.kubectl("get", "node", f"node-{node}", "-o", address), 10250
        with contextlib.suppress(OSError), socket.create_connection(kubelet, timeout=1):
            return True
        return False

    def await_node(self, node: int) -> None:
        """Waits until the node has renewed its Lease and has no taints."""

        def renewal() -> str:
            lease = ("-n", "kube-node-lease", "lease", f"node-{node}")
            return self.kubectl("get", *lease, "-o", "jsonpath={.spec.renewTime}")

        last, taints = renewal(), ("get", "node", f"node-{node}", "-o", "jsonpath={.spec.taints}")
        until(lambda: renewal() != last and not self.kubectl(*taints), f"node-{node} to be back")

    @contextlib.contextmanager
    def powered_off(self, node: int) -> Iterator[None]:
        self.control("node", node, "stop")
        try:
            yield
        finally:
            self.control("node", node, "start")
            self._share_disk(node)
        self.await_node(node)

    def indexes_on(self, node: int, uid: str) -> list[int]:
        """Returns the indexes of the job's pods on the node."""
        return [
            int(pod["metadata"]["labels"]["paceline.dev/index"])
            for pod in self.pods(uid)
            if pod["spec"].get("nodeName") == f"node-{node}"
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def _share_disk(self, node: int) -> None:
        """Mounts the run's disk in the node's own mount namespace."""
        call = ctypes.CDLL(None, use_errno=True).syscall
        if (copy := call(_OPEN_TREE, _HERE, bytes(self.disk), _CLONE)) < 0:
            raise OSError(ctypes.get_errno(), f"cannot share {self.disk} with the nodes")
        try:
            attach = (sys.executable, "-c", _MOVE_MOUNT, copy, self.disk)
            self.control("node", node, "run", *attach, keep=(copy,))
        finally:
            os.close(copy)

    def _declare(self, node: int, devices: str | None) -> None:
        amounts = {self.device: devices}
        patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        self.kubectl("patch", "node", f"node-{node}", "--subresource=status", "-p", patch)

    @contextlib.contextmanager
    def _wrapped_operator(self) -> Iterator[None]:
        path = str(self.wrapper.directory)
        container = {
            "name": "paceline",
            "env": [{"name": "PYTHONPATH", "value": path}],
            "volumeMounts": [{"name": "wrapper", "mountPath": path}],
        }
        pod = {
            "containers": [container],
            "volumes": [{"name": "wrapper", "hostPath": {"path": path}}],
        }
        self.kubectl("patch", *_OPERATOR, "-p", json.dumps({"spec": {"template": {"spec": pod}}}))
        try:
            self._await_rollout()
            yield
        finally:
            selector = "app.kubernetes.io/component=operator"
            said = self.kubectl("logs", *_OPERATOR[:2], "-l", selector, "--prefix", "--tail=-1")
            (self.directory / "operator.log").write_text(said)
            self.kubectl("rollout", "undo", *_OPERATOR)
            self._await_rollout()

    def _await_rollout(self) -> None:
        self.kubectl("rollout", "status", *_OPERATOR, "--timeout=60s")
