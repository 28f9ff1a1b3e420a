"""Keeps the servers of a local job off the network, where their framework has no such setting.

TensorFlow, Paddle and LightGBM listen on every interface at the ports that we give them. Linux lets
us take a copy of a descendant's socket and bind it to the loopback interface afterwards.
"""

import asyncio
import contextlib
import ctypes
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Iterator

from paceline.protocol.messages import Order

from ..context import Context
from ..process import procfs

_PIDFD_GETFD = 438  # the number of this system call on every architecture that trains models
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _LISTENING = 4, 20, 0x301, 1 << 10
# Of a `struct inet_diag_msg` behind its netlink header: port, address, interface and inode.
_HEADER, _PORT, _REST = (
    struct.Struct("=IH"),
    struct.Struct("!20xH"),
    struct.Struct("=24x16s16xI24xI"),
)
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 2.0
_ENDPOINT = re.compile(r"127\.0\.0\.1:(\d+)")


async def keep_servers_on_loopback(context: Context) -> None:
    """Checks often at the start of a round, since that is when servers start."""
    if sys.platform != "linux" or context.address != "127.0.0.1":
        return
    seen: set[int] = set()
    turn, since = None, 0.0
    while True:
        order = context.order()
        ports = _ports(order) | {context.own_port.number} - {0}
        if order["verb"] != "run" or not ports:
            await context.next_order()
            continue
        if turn != (now := (order["round"], order.get("turn"))):
            turn, since, seen = now, time.monotonic(), set()
        try:
            found = {inode: port for port, inode in _open_listeners() if port in ports}
            for inode in found.keys() - seen:
                _confine(inode)
        except OSError as error:
            why = f"cannot keep the job's servers on the loopback interface: {error.strerror}"
            context.output.note_once(why)
            return
        seen |= found.keys()
        pause = min(max((time.monotonic() - since) / 200, _LEAST_SECONDS), _MOST_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(context.next_order(), pause)


def _ports(order: Order) -> set[int]:
    variables = order["wiring"]["variables"]
    named = {value for name, value in variables.items() if name.endswith("_PORT")}
    named.update(*map(_ENDPOINT.findall, variables.values()))
    return {int(port) for port in named if port.isdecimal()}


def _open_listeners() -> Iterator[tuple[int, int]]:
    """Yields the port and inode of each TCP socket that listens on every interface."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            body = struct.pack("=BBxxI48x", family, socket.IPPROTO_TCP, _LISTENING)
            head = struct.pack("=IHHII", 16 + len(body), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
            kernel.send(head + body)
            for message in _messages(kernel):
                address, interface, inode = _REST.unpack_from(message)
                if not interface and not any(address):
                    yield _PORT.unpack_from(message)[0], inode


def _messages(kernel: socket.socket) -> Iterator[bytes]:
    while True:
        data = kernel.recv(1 << 16)
        while data:
            length, kind = _HEADER.unpack_from(data)
            if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or a kernel without this family
                return
            yield data[:length]
            data = data[(length + 3) & ~3 :]


def _confine(inode: int) -> None:
    """Binds a socket to the loopback interface, if a process of this replica holds the socket."""
    for pid in procfs.descendants():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                if procfs.read_link(pid, f"fd/{fd}") == f"socket:[{inode}]":
                    return _bind_to_loopback(pid, int(fd), inode)
    return None


def _bind_to_loopback(pid: int, fd: int, inode: int) -> None:
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    try:
        copy = libc.syscall(_PIDFD_GETFD, process, fd, 0)
    finally:
        os.close(process)
    if copy < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    if os.fstat(copy).st_ino != inode:  # the process has reused the descriptor meanwhile
        return os.close(copy)
    with socket.socket(fileno=copy) as listener:
        return listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
