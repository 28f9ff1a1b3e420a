"""Runs one remote command from a launcher. It takes the arguments of ssh, or else:

--rank NUMBER HOST PROGRAM ARGUMENTS...   with our own environment and directory, and no shell
"""

import contextlib
import json
import os
import queue
import select
import signal
import socket
import sys
import threading
import time

from . import tls, wire
from .wire import GREETING, HEADER, TOKEN_BYTES, HostEntry, HostTable, Kind, Request

_FAILED = 255  # as ssh
_WITH_VALUE = frozenset("BbcDEeFIiJLlmOoPpQRSWw")
_FORWARDED = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# A host may be listed a moment before its key has come.
_KEY_SECONDS = 30.0
_CONNECT_SECONDS = 20.0


class Failure(Exception):
    """The command cannot be run. The text gives the user the reason."""


def main(table_file: str, arguments: list[str]) -> int:
    # Otherwise our socket could get the number of a standard stream that the caller has closed.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    try:
        return _call(table_file, arguments)
    except Failure as failure:
        print(f"paceline: ssh: {failure}", file=sys.stderr, flush=True)
        return _FAILED


def _call(table_file: str, arguments: list[str]) -> int:
    if arguments[:1] == ["--rank"]:
        _, rank, name, *words = arguments
        table, flags = _look_up(table_file, name), ""
        env = {**os.environ, **_all_devices(table)}
        request = Request(rank=int(rank), command=words, env=env, cwd=os.getcwd())
    else:
        name, words, flags = parse(arguments)
        label = name.partition(".")[0]
        table = _look_up(table_file, label)
        if label in table["hosts"] or name.endswith((".svc", ".cluster.local")):
            name = label
        request = Request(line=" ".join(words) or 'exec "$0"')
    host = table["hosts"].get(name)
    real = _real_ssh(os.path.join(os.path.dirname(table_file), "bin"))
    if host is None:
        if real and "line" in request and not _looks_like_job_host(name, table):
            _exec(real, arguments)
        known = ", ".join(table["hosts"]) or "none"
        raise Failure(f"{name or 'nothing'} is not a host of this job, which has {known}")
    if real and table["ssh_key"] and host["facts"] and host["facts"]["sshd_port"]:
        options = {
            "HostName": host["address"],
            "Port": host["facts"]["sshd_port"],
            "BatchMode": "yes",
            # The image has made the host's key, and we have no way to know it.
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": os.devnull,
            "LogLevel": "ERROR",
        }
        ours = [f"-o{option}={value}" for option, value in options.items()]
        _exec(real, [*ours, "-i", table["ssh_key"], *arguments])
    try:
        return _Call(host).run(request, with_input="n" not in flags)
    except (OSError, EOFError) as error:
        why = getattr(error, "strerror", "") or error
        raise Failure(f"{name} ({host['address']}, port {host['port']}): {why}") from None


def parse(arguments: list[str]) -> tuple[str, list[str], str]:
    """Returns the host, the command and the flags. As with ssh, options may follow the host."""
    rest, name, flags, options_ended = list(arguments), "", "", False
    while rest:
        if rest[0] == "--" and not options_ended:
            options_ended = bool(rest.pop(0))
        elif rest[0].startswith("-") and not options_ended:
            letters = rest.pop(0)[1:]
            at = next((n for n, letter in enumerate(letters) if letter in _WITH_VALUE), None)
            flags += letters[:at]
            if at == len(letters) - 1:
                del rest[:1]
        elif not name:
            name = rest.pop(0).rpartition("@")[2]
        else:
            break
    return name, rest, flags


def _look_up(table_file: str, name: str) -> HostTable:
    deadline = time.monotonic() + _KEY_SECONDS
    while True:
        try:
            with open(table_file) as file:
                table: HostTable = json.load(file)
        except FileNotFoundError:
            raise Failure("the job's first round has not begun") from None
        if name not in table["hosts"] or table["hosts"][name]["key"]:
            return table
        if time.monotonic() > deadline:
            raise Failure(f"{name} is not accepting commands; `paceline get` may say why")
        time.sleep(0.05)


def _looks_like_job_host(name: str, table: HostTable) -> bool:
    """Recognizes the name of a removed or misspelled host, which must not go to the real ssh."""
    stems = {known.rstrip("0123456789-") for known in table["hosts"]}
    return name.rstrip("0123456789-") in stems


def _all_devices(table: HostTable) -> dict[str, str]:
    """Gives all hosts' GPUs to ranks that are told that they share one machine."""
    each = [host["facts"]["devices"] for host in table["hosts"].values() if host["facts"]]
    devices = dict.fromkeys(one for listed in each if listed for one in listed.split(","))
    return {"CUDA_VISIBLE_DEVICES": ",".join(devices)} if devices else {}


def _real_ssh(own_dir: str) -> str | None:
    directories = (each for each in os.get_exec_path() if os.path.abspath(each) != own_dir)
    paths = (os.path.join(directory, "ssh") for directory in directories)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _exec(program: str, arguments: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, [program, *arguments])


class _Call:
    def __init__(self, host: HostEntry) -> None:
        plain = socket.create_connection((host["address"], host["port"]), _CONNECT_SECONDS)
        self._connection: socket.socket | tls.DuplexClient = plain
        # One thread sends, as a signal's handler must not write into the middle of another frame.
        self._unsent: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._taken = threading.Semaphore(0)
        wire.keep_alive(plain)
        key, challenge = host["key"], os.urandom(TOKEN_BYTES)
        greeting = self._read(len(GREETING) + TOKEN_BYTES)
        plain.sendall(wire.answer(key, greeting, challenge, with_tls=tls.offers_tls(key)))
        wire.check_host(key, challenge, self._read(TOKEN_BYTES))
        if tls.offers_tls(key):
            self._connection = tls.DuplexClient(plain, key)
            self._connection.sendall(wire.confirmation(key, greeting))
        plain.settimeout(None)

    def run(self, request: Request, *, with_input: bool) -> int:
        self._send(Kind.RUN, json.dumps(request).encode())
        threading.Thread(target=self._keep_sending, daemon=True).start()
        for name in _FORWARDED:
            if signal.getsignal(signal.Signals[name]) is not signal.SIG_IGN:
                signal.signal(signal.Signals[name], self._forward_signal)
        if with_input:
            threading.Thread(target=self._feed, daemon=True).start()
        else:
            self._send(Kind.INPUT)
        while True:
            kind, size = HEADER.unpack(self._read(HEADER.size))
            body = self._read(size)
            if kind == Kind.EXIT:
                return body[0]
            if kind == Kind.TAKEN:
                self._taken.release()
            elif not _write(1 if kind == Kind.OUTPUT else 2, body):
                return 128 + signal.SIGPIPE

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data))):
                raise EOFError("it closed the connection")
            data += more
        return data

    def _send(self, kind: Kind, body: bytes = b"") -> None:
        self._unsent.put(wire.frame(kind, body))

    def _keep_sending(self) -> None:
        _leave_signals_to_main_thread()
        # The reader notices a closed connection, after it has read any remaining output.
        with contextlib.suppress(OSError):
            while True:
                self._connection.sendall(self._unsent.get())

    def _forward_signal(self, number: int, _frame: object) -> None:
        self._send(Kind.SIGNAL, signal.Signals(number).name.encode())

    def _feed(self) -> None:
        _leave_signals_to_main_thread()
        with contextlib.suppress(OSError):
            while select.select([0], [], []) and (data := os.read(0, wire.CHUNK_BYTES)):
                self._send(Kind.INPUT, data)
                self._taken.acquire()
        self._send(Kind.INPUT)


def _leave_signals_to_main_thread() -> None:
    """Blocks signals here, because the main thread would sleep through a signal to this thread."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[name] for name in _FORWARDED])


def _write(fd: int, data: bytes) -> bool:
    """Writes all of the data. Returns False if the reader has closed its end."""
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError:
            return False
    return True
