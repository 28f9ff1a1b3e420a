"""Runs the command of `paceline exec` in a pod, through the API server's WebSocket."""

import asyncio
import contextlib
import json
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Iterator
from concurrent.futures import CancelledError

import aiohttp

from paceline.api.status import Slot
from paceline.backends.kubernetes import conventions
from paceline.client.base import ExecRequest
from paceline.client.kubernetes.connection import Connection
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import PODS
from paceline.protocol.messages import IDENTITY_VARIABLE
from paceline.supervisor.files import exec_env

# The first byte of a message. Only the newer protocol can close one channel.
_INPUT, _OUTPUT, _ERRORS, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_RESIZE_SECONDS = 0.25
_TRAILING_SECONDS, _POLL_SECONDS = 15.0, 0.5
_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
# For the supervisor's own Python. It is sent, and not in the bundle, so that older pods work too.
_ENTER = f"""import json, os, signal, sys
env, path = dict(os.environ), sys.argv[1] + "/{exec_env.FILE}"
env.pop("{IDENTITY_VARIABLE}", None)
env.update({{"TERM": sys.argv[2]}} if sys.argv[2] else {{}})
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    if os.path.exists(path):
        place = json.load(open(path))
        env.update(place["env"])
        os.chdir(place["cwd"])
    os.execvpe(sys.argv[3], sys.argv[3:], env)
except OSError as error:
    print(f"error: cannot run {{sys.argv[3]}}: {{error.strerror}}", file=sys.stderr)
    sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
"""


async def run_in_pod(connection: Connection, request: ExecRequest) -> int:
    metadata = request.job["metadata"]
    pod = await find_pod(connection.api, request)
    query = [("container", _main(pod)["name"]), ("stdin", "true"), ("stdout", "true")]
    query += [("tty" if request.terminal else "stderr", "true")]
    query += [("command", word) for word in _command(_main(pod), request)]
    path = PODS.path(metadata["namespace"], pod["metadata"]["name"], "exec")
    try:
        async with connection.api.socket(path, query, _PROTOCOLS) as socket:
            with _raw() if request.terminal else contextlib.nullcontext():
                return await _relay(socket, request.terminal)
    except ApiError as error:
        if error.code == 403:
            raise PacelineError(
                "you may not run commands in pods; ask an administrator of the cluster of the "
                f"context {connection.context} for get and create on pods/exec"
            ) from None
        raise PacelineError(
            f"cannot run the command in {pod['metadata']['name']}: {error}"
        ) from None


async def find_pod(api: Api, request: ExecRequest) -> Json:
    """Returns the pod once its status says that it runs. The kubelet refuses exec until then."""
    metadata = request.job["metadata"]
    selector = f"{conventions.UID}={metadata['uid']},{conventions.STANDING}=member"
    deadline = time.monotonic() + _TRAILING_SECONDS
    while True:
        pods = await api.list(PODS, metadata["namespace"], selector)
        pods.sort(key=lambda pod: int(pod["metadata"]["labels"][conventions.INCARNATION]))
        may_wait = time.monotonic() < deadline
        found: dict[Slot, Json] = {}
        for pod in pods:
            if _runs(pod) or (may_wait and _is_starting(pod)):
                labels = pod["metadata"]["labels"]
                found[labels[conventions.ROLE], int(labels[conventions.INDEX])] = pod
        if _runs(chosen := found[request.choose(found)]):
            return chosen
        await asyncio.sleep(_POLL_SECONDS)


def _runs(pod: Json) -> bool:
    return any(
        each["name"] == _main(pod)["name"] and "running" in each["state"]
        for each in pod["status"].get("containerStatuses", ())
    )


def _is_starting(pod: Json) -> bool:
    is_placed = "nodeName" in pod["spec"] and "deletionTimestamp" not in pod["metadata"]
    return is_placed and pod["status"].get("phase") == "Pending"


def _main(pod: Json) -> Json:
    name = pod["metadata"].get("annotations", {}).get(conventions.MAIN_CONTAINER)
    containers: list[Json] = pod["spec"]["containers"]
    return next((each for each in containers if each["name"] == name), containers[0])


def _command(container: Json, request: ExecRequest) -> list[str]:
    """Returns the command, wrapped to get a rank's environment if the pod has a supervisor."""
    command = list(request.command) or _SHELL
    given = next((e for e in container.get("env", ()) if e["name"] == IDENTITY_VARIABLE), None)
    if given is None:
        return command
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    interpreter = json.loads(given["value"])["pod"]["interpreter"]
    term = os.environ.get("TERM", "") if request.terminal else ""
    return [*interpreter, "-c", _ENTER, mounts["paceline-scratch"], term, *command]


async def _relay(socket: aiohttp.ClientWebSocketResponse, terminal: bool) -> int:
    loop = asyncio.get_running_loop()
    threading.Thread(target=_forward_input, args=(socket, loop), daemon=True).start()
    sizing = asyncio.create_task(_forward_size(socket)) if terminal else None
    try:
        async for message in socket:
            if message.type != aiohttp.WSMsgType.BINARY or len(message.data) < 2:
                continue
            channel, data = message.data[0], message.data[1:]
            if channel in (_OUTPUT, _ERRORS):
                await asyncio.to_thread(_write, channel, data)
            elif channel == _STATUS:
                return _exit_code(json.loads(data))
    finally:
        if sizing:
            sizing.cancel()
    raise ApiError(0, "Unreachable", "the connection was lost")


def _write(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        data = data[os.write(descriptor, data) :]


def _exit_code(status: Json) -> int:
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    if status.get("status") != "Success":
        raise ApiError.of_status(status)
    return 0


def _forward_input(
    socket: aiohttp.ClientWebSocketResponse, loop: asyncio.AbstractEventLoop
) -> None:
    """Sends standard input. It runs in a thread, because an event loop cannot wait for a file."""

    def send(*message: int, data: bytes = b"") -> None:
        asyncio.run_coroutine_threadsafe(socket.send_bytes(bytes(message) + data), loop).result()

    with contextlib.suppress(OSError, RuntimeError, CancelledError, aiohttp.ClientError):
        while select.select([0], [], []) and (data := os.read(0, 1 << 15)):
            send(_INPUT, data=data)
        if socket.protocol == _PROTOCOLS[0]:
            send(_CLOSE, _INPUT)


async def _forward_size(socket: aiohttp.ClientWebSocketResponse) -> None:
    """Sends the terminal's size. It polls, because only the main thread can handle SIGWINCH."""
    sent = None
    with contextlib.suppress(OSError, aiohttp.ClientError):
        while True:
            if (size := os.get_terminal_size(1)) != sent:
                sent, text = size, json.dumps({"Width": size.columns, "Height": size.lines})
                await socket.send_bytes(bytes([_RESIZE]) + text.encode())
            await asyncio.sleep(_RESIZE_SECONDS)


@contextlib.contextmanager
def _raw() -> Iterator[None]:
    modes = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
