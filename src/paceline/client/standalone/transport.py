"""Sends requests to the standalone controller, and starts it if it is not running."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from paceline.errors import FieldError, InputError, NotFoundError, PacelineError
from paceline.home import API_VERSION, VERSION_MISMATCH, Home
from paceline.json_types import Json

_TRIES = 5
_STOP_SECONDS = 0.5
# The controller serves every job, so it gets only the variables that its interpreter may need.
_KEPT = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_KEPT_FOR_LOADER = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


class NoControllerError(PacelineError):
    pass


def _error(reply: Json) -> PacelineError:
    if reply["kind"] == "FieldError":
        return FieldError(tuple(reply["path"]), reply["error"], reply["job"])
    if reply["error"].startswith("the controller is of another version"):
        return PacelineError(VERSION_MISMATCH)  # version 1 does not say what happens to jobs
    kinds = {kind.__name__: kind for kind in (InputError, NotFoundError)}
    return kinds.get(reply["kind"], PacelineError)(reply["error"])


def _lines(connection: socket.socket, stop: threading.Event | None) -> Iterator[bytes]:
    connection.settimeout(_STOP_SECONDS if stop else None)
    begun: list[bytes] = []
    while not (stop and stop.is_set()):
        try:
            chunk = connection.recv(1 << 18)
        except TimeoutError:
            continue
        if not chunk:
            return
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            yield b"".join([*begun, end])
            begun = []
        begun.append(rest)


class Transport:
    def __init__(self, home: Home) -> None:
        self.home = home

    def call(self, name: str, /, *, start: bool = True, **arguments: Any) -> Json:
        """Returns the reply. Every call is safe to repeat, so it retries if the controller dies."""
        for attempt in range(_TRIES):
            for result in self.stream(name, start=start, **arguments):
                return result
            time.sleep(0.05 * attempt)
        raise PacelineError(
            f"the controller keeps closing the connection; see {self.home.controller_log}"
        )

    def stream(
        self,
        name: str,
        /,
        *,
        start: bool = True,
        stop: threading.Event | None = None,
        **arguments: Any,
    ) -> Iterator[Json]:
        """Yields results until the controller hangs up, or `stop` is set."""
        request = {"version": API_VERSION, "call": name, "arguments": arguments}
        with self._connect(start) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(json.dumps(request).encode() + b"\n")
            for line in _lines(connection, stop):
                reply = json.loads(line)
                if "error" in reply:
                    raise _error(reply)
                yield reply["result"]

    def _connect(self, start: bool) -> socket.socket:
        for _ in range(_TRIES):
            connection = socket.socket(socket.AF_UNIX)
            if self.home.has_runtime() and connection.connect_ex(self.home.api_socket) == 0:
                return connection
            connection.close()
            if not start:
                raise NoControllerError("no controller is running")
            self._start_controller()
        raise PacelineError(f"the controller did not start; see {self.home.controller_log}")

    def _start_controller(self) -> None:
        import subprocess

        if not (os.path.exists(sys.executable) and os.path.exists(__file__)):
            raise PacelineError(
                "no controller is running, and this command cannot start one, because the "
                "installation that it runs from is gone; run `paceline get` from another "
                "installation"
            )
        env = {name: os.environ[name] for name in (*_KEPT, *_KEPT_FOR_LOADER) if name in os.environ}
        if "PYTHONPATH" in env:
            directories = env["PYTHONPATH"].split(os.pathsep)
            package = os.path.abspath(os.path.join(__file__, "../../../.."))
            # It is usually the job's and may hide any module, so keep it only if we need it.
            needed = package in map(os.path.abspath, directories)
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, directories)) if needed else ""
        started = subprocess.run(
            [sys.executable, "-m", "paceline.backends.standalone"],
            env=env | {"PACELINE_HOME": self.home.root},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            check=False,
        )
        if output := started.stdout.decode(errors="replace").strip():
            raise PacelineError(f"the controller did not start: {output}")
