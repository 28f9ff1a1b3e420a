"""The same user as in `harness`, but with a cluster.

No image with PyTorch is built: pods mount this machine's Python and the test's folder, so a test
sees their files, and can signal their processes.
"""

import asyncio
import contextlib
import functools
import json
import os
import subprocess

import psutil

from bench.pods import known_inside_as, with_this_machine
from harness import User, manifest, until
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import (
    CONFIG_MAPS,
    JOBS,
    LEASES,
    NAMESPACES,
    PODS,
    REQUEST_KINDS,
    SECRETS,
    SERVICES,
)

BUSYBOX = os.environ.get("PACELINE_TEST_BUSYBOX", "localhost/busybox:local")
SYSTEM = "paceline-system"
_NO_SUCH_PROCESS = 2**22  # above any real id
_UNSEEN = {"phase": None, "message": "", "reason": ""}


def counts(failures=0, disruptions=0, resizes=0):
    return {"failures": failures, "disruptions": disruptions, "resizes": resizes}


def in_busybox(line, name="job", **role):
    return manifest(name, **{"image": BUSYBOX, "command": ["sh", "-c", line]} | role)


def _with_roles(document, fitted):
    """In any format."""
    if pod := document.get("k8sPod"):
        template = fitted({"any": {"template": {"spec": pod["podSpec"]}}})["any"]["template"]
        return document | {"k8sPod": pod | {"podSpec": template["spec"]}}
    spec = json.loads(json.dumps(document.get("spec", {})))
    for field in [name for name in spec if name == "roles" or name.endswith("ReplicaSpecs")]:
        spec[field] = fitted(spec[field])
    if "pserver" in spec:
        pod = fitted({"any": {}})["any"]["template"]["spec"]
        (main,) = pod["containers"]
        spec |= {"image": main["image"], "volumes": pod["volumes"]}
        spec["volumeMounts"], spec["trainer"]["workspace"] = (
            main["volumeMounts"],
            main["workingDir"],
        )
        for role in ("pserver", "trainer"):
            spec[role]["envs"] = {each["name"]: each["value"] for each in main["env"]}
    return document | {"spec": spec} if spec else document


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
    for process in known_inside_as(pid):
        with contextlib.suppress(OSError, psutil.Error):
            is_there = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
            if is_there and process.create_time() < before + 1:
                return process.pid
    return _NO_SUCH_PROCESS + pid


class ClusterUser(User):
    pause = 0.1
    preload = ("kubernetes_asyncio.config", "paceline.client.kubernetes.client")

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
        env, also = dict(self.pod_env), [each.parent for each in self.environments]
        if self.environments:
            programs = [str(each / "bin") for each in reversed(self.environments)]
            env["PATH"] = ":".join([*programs, "/usr/bin", "/bin"])

        def fitted(roles):
            job = with_this_machine({"spec": {"roles": roles}}, self.folder, env, also)
            return job["spec"]["roles"]

        return super().file([_with_roles(each, fitted) for each in documents])

    def job(self, name="job"):
        return {"status": _UNSEEN} | self.kube.get(JOBS, self.namespace, name)

    def jobs(self):
        return self.kube.list(JOBS, self.namespace)

    def requests(self):
        found = [each for kind in REQUEST_KINDS for each in self.kube.list(kind, self.namespace)]
        statuses = {each["metadata"]["name"]: each.get("status", {}) for each in found}
        return {name: status.get("asScaleRequest", status) for name, status in statuses.items()}

    def pods(self, name="job", index=None):
        selector = f"paceline.dev/job={name}"
        selector += "" if index is None else f",paceline.dev/index={index}"
        return self.kube.list(PODS, self.namespace, selector)

    def running_pods(self, name="job"):
        """A pod's status can trail its ranks. Until it has caught up, the kubelet gives no log."""

        def running():
            pods = self.pods(name)
            return all(pod["status"]["phase"] == "Running" for pod in pods) and pods

        return until(running, pause=self.pause)

    def pod(self, index, name="job"):
        """The latest pod of a worker."""
        pods = until(lambda: self.pods(name, index), pause=self.pause)
        return max(pods, key=lambda pod: int(pod["metadata"]["labels"]["paceline.dev/incarnation"]))

    def leader(self):
        """The operator's pod that leads."""
        holder = self.kube.get(LEASES, SYSTEM, "paceline")["spec"]["holderIdentity"]
        return self.kube.get(PODS, SYSTEM, holder)

    def operator_processes(self, pods=None):
        names = [pod["metadata"]["name"] for pod in pods or self.kube.list(PODS, SYSTEM)]
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] if process.environ().get("POD_NAME") in names else []
        return found

    def leader_process(self):
        (process,) = self.operator_processes([self.leader()])
        return process

    def controller_pid(self):
        return self.leader_process().pid

    def await_operator(self):
        """With new pods where one has crashed, which the kubelet would start later and later."""
        for pod in self.kube.list(PODS, SYSTEM):
            (container,) = pod["status"].get("containerStatuses") or [{}]
            if container.get("restartCount") or not self.operator_processes([pod]):
                self.kubectl(
                    "-n", SYSTEM, "delete", "pod", pod["metadata"]["name"], "--ignore-not-found"
                )
        self.kubectl("-n", SYSTEM, "rollout", "status", "deployment/paceline", "--timeout=90s")

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = PODS.path(self.namespace, name, "eviction")
        self.kubectl("create", "--raw", path, "-f", self.write("eviction", json.dumps(eviction)))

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
            # Deleting a namespace takes some 150 requests, so on our own cluster an idle one stays.
            holds = (self.kube.list(kind, self.namespace) for kind in (PODS, JOBS, *REQUEST_KINDS))
            if "PACELINE_TEST_CLUSTER" not in os.environ or any(holds):
                self.kube.delete(NAMESPACES, None, self.namespace)
            self.kube.close()
