"""What is different for a supervisor that is the first process of a container."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import random
import re
import ssl
import sys
import time
from dataclasses import asdict, replace
from typing import Any

from paceline.protocol.messages import (
    ADDRESS_VARIABLE,
    HEARTBEAT_SECONDS,
    MAX_MESSAGE_BYTES,
    SERVER_NAME,
    Excerpt,
    Hello,
    Identity,
    Report,
    Setup,
)

from ..output.console import Console
from .base import Connection, Habitat, Log

_ATTEMPTS, _ATTEMPT_SECONDS = 8, 0.25
_HANDSHAKE_SECONDS = 2.0
_COMPLAIN_SECONDS = 5.0  # a change of leader takes less, and is not worth a line
_RESULT_BYTES = 4096  # what the kubelet keeps of a termination message
_MEMORY_EVENTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


async def _dial(host: str, port: int) -> Connection:
    """Attempts overlap, as a Service goes on sending some to a dead node for most of a minute."""
    attempts: set[asyncio.Task[Connection]] = set()
    failure: OSError = TimeoutError()
    try:
        for _number in range(_ATTEMPTS):
            opening = asyncio.open_connection(host, port, limit=MAX_MESSAGE_BYTES)
            attempts.add(asyncio.create_task(opening))
            done, _ = await asyncio.wait(
                attempts, timeout=_ATTEMPT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for attempt in done:
                attempts.remove(attempt)
                try:
                    return attempt.result()
                except OSError as error:
                    if error.errno not in (errno.EHOSTUNREACH, errno.ENETUNREACH):
                        raise
                    failure = error
        raise failure
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.exception():
                attempt.result()[1].close()


def _end(text: str, size: int) -> str:
    return text[max(len(text) - size, 0) :]


class Pod(Habitat):
    patience = 3.5 * HEARTBEAT_SECONDS

    def __init__(self, identity: Identity) -> None:
        super().__init__(identity)
        self._pod = identity["pod"]
        self.address = os.environ[ADDRESS_VARIABLE]
        self.interpreter = self._pod["interpreter"]
        self._console = Console()
        self._hosts = itertools.cycle(self._pod["hosts"])
        self._host = next(self._hosts)
        self._trust: tuple[str, ssl.SSLContext] | None = None
        self._lost_since: float | None = None
        self._complained = False

    async def connect(self) -> tuple[Connection, Hello]:
        # Read each time, because the operator renews its authority under running pods.
        with open(self._pod["authority_file"]) as file:
            authority = file.read()
        with open(self._pod["token_file"]) as file:
            token = file.read()
        if self._trust is None or self._trust[0] != authority:
            # Not the default context, which obeys variables that are meant for the job.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.load_verify_locations(cadata=authority)
            self._trust = authority, context
        connection = await _dial(self._host, self._pod["port"])
        await connection[1].start_tls(
            self._trust[1], server_hostname=SERVER_NAME, ssl_handshake_timeout=_HANDSHAKE_SECONDS
        )
        return connection, {**self._identity["hello"], "token": token}

    def reached(self) -> None:
        if self._complained:
            self.note("the operator can be reached again")
        self._lost_since, self._complained = None, False

    def refused(self, why: str) -> None:
        self.note(f"stopping, as the operator says: {why}")

    def lost(self, error: Exception) -> float:
        self._lost_since = self._lost_since or time.monotonic()
        lasted = time.monotonic() - self._lost_since
        if lasted > _COMPLAIN_SECONDS and not self._complained:
            self._complained = True
            why = str(error) or "no answer"
            self.note(
                f"cannot reach the operator at {self._host}, port {self._pod['port']} ({why}); "
                "no rank starts or recovers until it is back"
            )
        if not isinstance(error, ConnectionError):  # which is what a standby answers
            self._host = next(self._hosts)
        return min(0.05 + lasted / 10, 1) * random.uniform(0.5, 1.5)

    def news(self, *, first: bool = False, last: bool = False) -> dict[str, Any]:
        text = self._console.take(whole=first)
        output = {"output": Excerpt(text=text, whole=first, last=last)} if text or last else {}
        return output if last else {"lease": time.monotonic(), **output}

    def first_witnesses(self) -> dict[str, Any]:
        """The kubelet gives every container the API server's address."""
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{x}", "") for x in ("HOST", "PORT"))
        return {
            "api": (host, int(port)) if host and port.isdecimal() else None,
            "operator": (self._pod["hosts"][0], self._pod["port"]),
        }

    def note(self, text: str) -> None:
        self._console.note(self._console.round, text)

    def complete(self, setup: Setup) -> Setup:
        """The kubelet has filled in the variables and the command, so no Secret passes the link."""
        main = setup["main"]
        main["command"] = sys.argv[2:]
        main["env"] = dict(os.environ)
        main["cwd"] = os.path.normpath(os.path.join(os.getcwd(), main["cwd"]))
        umask = os.umask(0)
        setup["inherited"] = {"umask": umask, "cpus": sorted(os.sched_getaffinity(0))}
        return setup

    def open_log(self, setup: Setup) -> Log:
        return self._console

    def out_of_memory_kills(self) -> int:
        for path in _MEMORY_EVENTS:
            with contextlib.suppress(OSError), open(path) as events:
                if found := re.search(r"^oom_kill (\d+)", events.read(), re.MULTILINE):
                    return int(found[1])
        return 0

    def keep_result(self, setup: Setup, report: Report) -> None:
        """In the container's termination message, which the pod's status then holds."""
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

    def farewell(self, report: Report, signal_number: int) -> int:
        """What `kubectl get pods` shows as Completed or Error should be so."""
        self._console.end_lines()
        if report.state == "finished":
            return 0
        if signal_number:
            return 128 + signal_number
        exits = [report.broken] if report.broken else report.exits
        return next((exit_.code for exit_ in exits if exit_.code and not exit_.asked), 0)
