"""Runs a supervisor as the first process of a pod's main container."""

import contextlib
import json
import os
import re
import sys
import time
from dataclasses import asdict, replace
from typing import Any

from paceline.protocol.messages import ADDRESS_VARIABLE, Excerpt, Identity, Report, Setup

from ..context import Context
from ..files.cache_transfer import CacheTransfer
from ..inside.startup.pinned_snapshot import read
from ..output.console import Console
from ..pinning.shared_code import volumes_in
from ..tasks import background
from .base import Log
from .tls import TlsPlatform

_RESULT_BYTES = 4096  # what the kubelet keeps of a termination message
_MEMORY_EVENTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


def _end(text: str, size: int) -> str:
    return text[max(len(text) - size, 0) :]


class PodPlatform(TlsPlatform):
    def __init__(self, identity: Identity) -> None:
        super().__init__(identity["pod"], identity["hello"])
        self._console = Console()
        self.address = os.environ[ADDRESS_VARIABLE]
        self.interpreter = identity["pod"]["interpreter"]

    def heartbeat(self, *, first: bool = False, last: bool = False) -> dict[str, Any]:
        text = self._console.take(whole=first)
        output = {"output": Excerpt(text=text, whole=first, last=last)} if text or last else {}
        return output if last else {"lease": time.monotonic(), **output}

    def first_witnesses(self) -> dict[str, Any]:
        """Returns the addresses of the operator, and of the API server, which the kubelet gives."""
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{x}", "") for x in ("HOST", "PORT"))
        return {
            "api": (host, int(port)) if host and port.isdecimal() else None,
            "operator": (self._endpoint["hosts"][0], self._endpoint["port"]),
        }

    def note(self, text: str) -> None:
        self._console.note(self._console.round, text)

    def complete(self, setup: Setup) -> Setup:
        """Takes the command and environment from the kubelet, so that no Secret is ever sent."""
        main = setup["main"]
        main["command"] = sys.argv[2:]
        main["env"] = dict(os.environ)
        main["cwd"] = os.path.normpath(os.path.join(os.getcwd(), main["cwd"]))
        umask = os.umask(0)
        setup["inherited"] = {"umask": umask, "cpus": sorted(os.sched_getaffinity(0))}
        return setup

    async def share_caches(self, context: Context) -> None:
        volumes = volumes_in(os.fsdecode(read("/proc/self/mountinfo")))
        caches = CacheTransfer(context.setup, volumes, context.client.ask, context.output.note_once)
        await caches.download()
        background(caches.keep_uploading())
        background(caches.keep_downloading(lambda: context.order()["verb"] == "prepare"))

    def open_log(self, setup: Setup) -> Log:
        return self._console

    def out_of_memory_kills(self) -> int:
        for path in _MEMORY_EVENTS:
            with contextlib.suppress(OSError), open(path) as events:
                if found := re.search(r"^oom_kill (\d+)", events.read(), re.MULTILINE):
                    return int(found[1])
        return 0

    def save_result(self, setup: Setup, report: Report) -> None:
        """Writes the container's termination message, which the pod's status then holds."""
        faults = [exit_ for exit_ in report.exits if exit_.code and not exit_.asked][:4]
        for size in (600, 200, 0):
            exits = tuple(
                replace(e, tail=_end(e.tail, size), printed=_end(e.printed, size)) for e in faults
            )
            broken = report.broken and replace(report.broken, tail=report.broken.tail[:size])
            text = json.dumps(asdict(replace(report, exits=exits, broken=broken)))
            if len(text) <= _RESULT_BYTES:
                break
        with contextlib.suppress(OSError), open(setup["result_file"], "w") as file:
            file.write(text)

    def finish(self, report: Report, signal_number: int) -> int:
        """Exits so that `kubectl get pods` shows Completed or Error correctly."""
        self._console.end_lines()
        if report.state == "finished":
            return 0
        if signal_number:
            return 128 + signal_number
        exits = [report.broken] if report.broken else report.exits
        return next((exit_.code for exit_ in exits if exit_.code and not exit_.asked), 0)
