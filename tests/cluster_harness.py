"""The same user as in `harness`, but with a cluster.

No image with PyTorch is built: pods mount this machine's Python and the test's folder, so a test
sees their files, and can signal their processes.
"""

import asyncio
import contextlib
import copy
import functools
import os
import subprocess
import sys
from pathlib import Path

import psutil

from harness import BIN, MARK, User, until
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import CONFIG_MAPS, JOBS, LEASES, NAMESPACES, PODS, SECRETS, SERVICES

ROOT = Path(__file__).parents[1]
HOST_IMAGE = os.environ.get("PACELINE_TEST_HOST_IMAGE", "localhost/host:local")
BUSYBOX = os.environ.get("PACELINE_TEST_BUSYBOX", "localhost/busybox:local")
HOST_ROOT = os.environ.get("PACELINE_TEST_HOST_ROOT", "")  # where nodes see this machine's files
SYSTEM = "paceline-system"
_NO_SUCH_PROCESS = 2**22  # above any real id
_UNSEEN = {"phase": None, "message": "", "reason": ""}


class Kube:
    """The API without await, for polling: kubectl takes a hundred times as long."""

    def __init__(self, context):
        self._loop = asyncio.new_event_loop()
        self._api = self._loop.run_until_complete(Api.connect(context, rate=None))

    def __getattr__(self, verb):
        call = getattr(self._api, verb)
        return lambda *arguments, **options: self._loop.run_until_complete(
            call(*arguments, **options)
        )


def host_pid(namespace, pid, before):
    """Our id for the process that had `pid` in a namespace at the time `before`."""
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                ids = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2]
                is_it = int(ids.partition("\n")[0].split()[-1]) == pid
                if is_it and process.create_time() < before + 1:
                    return process.pid
    return _NO_SUCH_PROCESS + pid


class ClusterUser(User):
    pause = 0.1

    def __init__(self, context, home, folder):
        super().__init__(home, folder)
        self.context, self.kube = context, Kube(context)
        self.env["PACELINE_CONTEXT"] = context
        self._host_pid = functools.cache(host_pid)
        self.kube.create(NAMESPACES, {"metadata": {"name": self.namespace}})

    def kubectl(self, *arguments, code=0):
        command = ["kubectl", "--context", self.context, "-n", self.namespace, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=180)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    def file(self, documents):
        return super().file([self.with_this_machine(each) for each in documents])

    def with_this_machine(self, document):
        """Lends this machine's programs to each role that names no image."""
        document = copy.deepcopy(document)
        paths = {
            "/usr",
            sys.base_prefix,
            sys.prefix,
            ROOT / "tests",
            ROOT / "examples",
            self.folder,
        }
        named = {f"host-{at}": path for at, path in enumerate(sorted(map(str, paths)))}
        env = {"PATH": f"{BIN}:/usr/bin:/bin", MARK: self.namespace}
        for role in document.get("spec", {}).get("roles", {}).values():
            if "image" in role:
                continue
            pod = role.setdefault("template", {}).setdefault("spec", {})
            pod.setdefault("volumes", []).extend(
                {"name": name, "hostPath": {"path": HOST_ROOT + path}}
                for name, path in named.items()
            )
            pod.setdefault("containers", [{"name": "main"}])
            for container in [*pod.get("initContainers", []), *pod["containers"]]:
                container |= {"image": HOST_IMAGE, "workingDir": str(self.folder)}
                container.setdefault("env", []).extend(
                    {"name": name, "value": value} for name, value in env.items()
                )
                container.setdefault("volumeMounts", []).extend(
                    {"name": name, "mountPath": path, "readOnly": path != str(self.folder)}
                    for name, path in named.items()
                )
        return document

    def job(self, name="job"):
        return {"status": _UNSEEN} | self.kube.get(JOBS, self.namespace, name)

    def jobs(self):
        return self.kube.list(JOBS, self.namespace)

    def pods(self, name="job", index=None):
        selector = f"paceline.dev/job={name}"
        selector += "" if index is None else f",paceline.dev/index={index}"
        return self.kube.list(PODS, self.namespace, selector)

    def pod(self, index, name="job"):
        """The latest pod of a worker."""
        pods = until(lambda: self.pods(name, index), pause=self.pause)
        return max(pods, key=lambda pod: int(pod["metadata"]["labels"]["paceline.dev/incarnation"]))

    def leader(self):
        """The operator's pod that leads."""
        holder = self.kube.get(LEASES, SYSTEM, "paceline")["spec"]["holderIdentity"]
        return self.kube.get(PODS, SYSTEM, holder)

    def seen_from_here(self, event):
        ids = {field: event[field] for field in ("pid", "supervisor", "child") if field in event}
        return event | {k: self._host_pid(event["pids"], v, event["time"]) for k, v in ids.items()}

    def remains(self, actor):
        return bool(self.pods(actor["job"], actor["env"]["PACELINE_INDEX"]))

    def leftovers(self):
        kinds = (JOBS, PODS, SERVICES, SECRETS, CONFIG_MAPS)
        return [
            f"{kind.kind}/{each['metadata']['name']}"
            for kind in kinds
            for each in self.kube.list(
                kind, self.namespace, "" if kind is JOBS else "paceline.dev/uid"
            )
        ]

    def delete_jobs(self):
        stop = {"metadata": {"annotations": {"paceline.dev/stop": "now"}}}
        for name in self.names():
            with contextlib.suppress(ApiError):  # its time to live may have run out
                self.kube.patch(JOBS, self.namespace, name, stop)
                self.kube.delete(JOBS, self.namespace, name, propagation="Foreground")
        until(lambda: not self.leftovers(), self.leftovers, pause=0.25)

    def leave(self):
        try:
            super().leave()
        finally:
            self.kube.delete(NAMESPACES, None, self.namespace)
            self.kube.close()
