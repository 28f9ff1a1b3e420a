"""Requests to the local controller, which is started whenever none answers."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

from paceline.errors import FieldError, InputError, NotFoundError, PacelineError
from paceline.home import Home

_TRIES = 5
# The controller's environment is nobody's job's, so it gets only what its interpreter may need.
_KEPT = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_KEPT_FOR_LOADER = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


class NoControllerError(PacelineError):
    pass


class Transport:
    def __init__(self, home: Home) -> None:
        self.home = home

    def call(self, path: str, body: Any = None, *, start: bool = True) -> dict[str, Any]:
        """GET, or POST with a body. Every request is safe to send twice."""
        for attempt in range(_TRIES):
            with (
                contextlib.suppress(ConnectionError, ValueError),
                self.open(path, body, start) as reply,
            ):
                return dict(json.load(reply))
            time.sleep(0.05 * attempt)
        raise PacelineError(f"the controller keeps hanging up; see {self.home.controller_log}")

    @contextlib.contextmanager
    def open(self, path: str, body: Any = None, start: bool = True) -> Iterator[IO[bytes]]:
        """Yields the body of a good reply. Raises ConnectionError if the controller went away.

        HTTP/1.0 ends a body by closing, which is all that there is to parse; importing http.client
        would double the time that `paceline get` takes.
        """
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{'POST' if data else 'GET'} {path} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
        with self._connect(start) as connection, connection.makefile("rb") as reply:
            connection.sendall(head.encode() + data)
            status = reply.readline().split()[1:2]
            while reply.readline().strip():
                pass
            if not status:
                raise ConnectionError
            if status != [b"200"]:
                raise self._error(int(status[0]), reply.read())
            yield reply

    def _error(self, status: int, text: bytes) -> PacelineError:
        try:
            body = json.loads(text)
        except ValueError:
            return PacelineError(
                f"the controller failed ({status}); see {self.home.controller_log}"
            )
        if "path" in body:
            return FieldError(tuple(body["path"]), body["error"], body["job"])
        return {400: InputError, 404: NotFoundError}.get(status, PacelineError)(body["error"])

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

        env = {name: os.environ[name] for name in (*_KEPT, *_KEPT_FOR_LOADER) if name in os.environ}
        if "PYTHONPATH" in env:
            folders = env["PYTHONPATH"].split(os.pathsep)
            package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
            # It is the job's as a rule, and may shadow anything; keep it only if we are on it.
            needed = package in map(os.path.abspath, folders)
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders)) if needed else ""
        started = subprocess.run(
            [sys.executable, "-m", "paceline.controller"],
            env=env | {"PACELINE_HOME": self.home.root},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            check=False,
        )
        if complaint := started.stdout.decode(errors="replace").strip():
            raise PacelineError(f"the controller did not start: {complaint}")
