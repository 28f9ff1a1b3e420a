"""Keeps the servers of a local job off the network, where their framework has no such setting.

TensorFlow, Paddle and LightGBM listen on every interface at the ports that we give them. A seccomp
filter makes each `listen` of a descendant wait for us. We take a copy of the socket and bind it to
the loopback interface first, so the port is never open. Where the system forbids that, a job whose
servers would be open on the machine's network is refused.
"""

import asyncio
import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import re
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterable

from ..context import Context
from ..process import procfs

_OPT_OUT_VARIABLE = "PACELINE_OPEN_SERVERS"
_HARDWARE_INTERFACES = "/sys/class/net/*/device"  # a container with its own network has none
_SECCOMP_AND_LISTEN = {"x86_64": (317, 50), "aarch64": (277, 201), "ppc64le": (358, 329)}
_PIDFD_GETFD = 438  # the number of this system call on all of those architectures
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER = 38, 1, 8
_SPEC_ALLOW = 4  # without this flag, some kernels slow down every process that has a filter
_LOAD, _JUMP_IF_EQUAL, _RETURN, _NOTIFY, _ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("=QI20xQ40x")  # its id, the thread, and the call's first argument
_CANNOT_CONFINE = "cannot keep the job's servers on the loopback interface: {}"
_ENDPOINT = re.compile(r"127\.0\.0\.1:(\d+)")


def keep_servers_on_loopback(context: Context) -> str:
    """Applies to the processes that this thread starts from now on. Returns any refusal."""
    if context.address != "127.0.0.1":
        return ""
    names = context.order()["wiring"]["variables"]
    has_ports = context.own_port.number or any(name.endswith("_PORT") for name in names)
    has_setting = any(name.endswith("_BIND_ADDRESS") for name in names)
    if not has_ports or has_setting or context.setup["main"]["env"].get(_OPT_OUT_VARIABLE):
        return ""
    loop = asyncio.get_running_loop()

    def on_listen(thread: int, fd: int) -> None:
        try:
            _confine(thread, fd, _ports(context, thread))
        except OSError as error:
            loop.call_soon_threadsafe(warn, error)

    def warn(error: OSError) -> None:
        context.output.note_once(_CANNOT_CONFINE.format(error.strerror))

    try:
        # A kernel that cannot do this cannot let a filtered call continue either.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            _confine(os.getpid(), probe.fileno(), ())
        threading.Thread(target=_serve, args=(_install_filter(), on_listen), daemon=True).start()
    except OSError as error:
        # A single rank needs no server, and a container's ports are not the machine's ports.
        if context.order()["place"]["world_size"] > 1 and glob.glob(_HARDWARE_INTERFACES):
            return (
                f"{_CANNOT_CONFINE.format(error.strerror)}. Anyone who can reach this machine "
                f"could use them. If the network is trusted, set {_OPT_OUT_VARIABLE}=1"
            )
        warn(error)
    return ""


def _install_filter() -> int:
    """Returns the descriptor on which the kernel announces each call of `listen`."""
    if sys.platform != "linux" or not (numbers := _SECCOMP_AND_LISTEN.get(os.uname().machine)):
        raise OSError(errno.ENOSYS, "this system is not supported")
    seccomp, listen = numbers
    steps = [(_LOAD, 0, 0, 0), (_JUMP_IF_EQUAL, 0, 1, listen)]
    steps += [(_RETURN, 0, 0, _NOTIFY), (_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    # Only root may add a filter without this flag, which disables setuid programs such as sudo.
    ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return _syscall(seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _SPEC_ALLOW, program)


def _serve(notifications: int, on_listen: Callable[[int, int], None]) -> None:
    while True:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # a signal ended the call
            received = fcntl.ioctl(notifications, _RECEIVE, bytes(_NOTIFICATION.size))
            call, thread, fd = _NOTIFICATION.unpack(received)
            on_listen(thread, fd)
            fcntl.ioctl(notifications, _SEND, struct.pack("=Q12xI", call, _CONTINUE))


def _ports(context: Context, thread: int) -> set[int]:
    """Returns the ports that we gave the job, and those that its launcher gave the caller."""
    variables = context.order()["wiring"]["variables"]
    named = {value for name, value in variables.items() if name.endswith("_PORT")}
    named.update(*map(_ENDPOINT.findall, [*variables.values(), procfs.read(thread, "environ")]))
    return {context.own_port.number, *map(int, filter(str.isdecimal, named))} - {0}


def _confine(thread: int, fd: int, ports: Iterable[int]) -> None:
    """Binds a thread's socket to the loopback interface, if it has one of the ports everywhere."""
    if not (pid := re.search(r"\nTgid:\s(\d+)", procfs.read(thread, "status"))):
        return
    process = os.pidfd_open(int(pid[1]))
    try:
        copy = _syscall(_PIDFD_GETFD, process, fd, 0)
    finally:
        os.close(process)
    with socket.socket(fileno=copy) as server:
        everywhere = [(host, port) for host in ("0.0.0.0", "::") for port in ports]
        if server.getsockname()[:2] in everywhere:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _syscall(*arguments: int | bytes) -> int:
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
