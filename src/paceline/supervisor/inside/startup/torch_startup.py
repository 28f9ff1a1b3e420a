"""Intercepts launchers and confines PyTorch's store, as any Python of a PyTorch job starts.

It is loaded by its path, so it imports nothing of ours, and little else until it is needed.
"""

from __future__ import annotations

import os
import sys

_STORE_VARIABLE = "PACELINE_STORE_ADDRESS"
_SHIM_VARIABLE = "PACELINE_STAND_IN"
# Each launcher's program or module, and the first argument that makes it a launcher.
_PROGRAMS = {
    **dict.fromkeys(["torchrun", "accelerate-launch", "deepspeed", "deepspeed.pt"], ""),
    "accelerate": "launch",
}
_MODULES = {
    **dict.fromkeys(["torch.distributed.run", "torch.distributed.launch"], ""),
    **dict.fromkeys(["accelerate.commands.launch", "deepspeed.launcher.runner"], ""),
    "accelerate.commands.accelerate_cli": "launch",
}


def install() -> None:
    if shim := os.environ.get(_SHIM_VARIABLE):
        _exec_shim(shim.split("\n"))
    if address := os.environ.get(_STORE_VARIABLE):
        sys.meta_path.insert(0, _StoreFinder(address))


def _exec_shim(shim: list[str]) -> None:
    """Runs the shim for calls that do not search PATH: a full path, and `python -m`."""
    program, *arguments = getattr(sys, "argv", None) or [""]
    verbs = ("", *arguments[:1])
    if _PROGRAMS.get(os.path.basename(program)) in verbs:
        os.execv(shim[0], [*shim, program, *arguments])
    if program == "-m":
        whole = _command_line()
        head = whole[1 : len(whole) - len(arguments)]
        if head and _MODULES.get(head[-1]) in verbs:
            os.execv(shim[0], [*shim, sys.executable, *head, *arguments])


def _command_line() -> list[str]:
    if hasattr(sys, "orig_argv"):
        return list(sys.orig_argv)
    try:
        with open("/proc/self/cmdline", "rb") as file:
            return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    except OSError:
        return []


class _StoreFinder:
    """Finds no module. It only notices when PyTorch has defined its store."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._patched: object = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.distributed.rendezvous":
            store = getattr(sys.modules.get("torch.distributed"), "TCPStore", None)
            if store is not None and store is not self._patched:
                self._patched = store
                _keep_on_address(store, self._address)


def _keep_on_address(store: type, address: str) -> None:
    """Gives PyTorch's server a socket, because otherwise it listens on every interface."""
    real = vars(store)["__init__"]
    names = ("host_name", "port", "world_size", "is_master")

    def __init__(self: object, *arguments: object, **named: object) -> None:
        given = dict(zip(names, arguments), **named)
        host, port = given.get("host_name"), given.get("port")
        has_socket = len(arguments) > 7 or given.get("master_listen_fd") is not None
        if has_socket or not isinstance(host, str) or not isinstance(port, int):
            return real(self, *arguments, **named)  # type: ignore[no-any-return]

        def call(**changes: object) -> None:
            first = [changes.pop(name, given[name]) for name in names[: min(len(arguments), 2)]]
            real(self, *first, *arguments[len(first) :], **{**named, **changes})

        listener = _listen(address, port) if given.get("is_master") else None
        # If the port is in use, PyTorch shares the server that has the port, or says why not.
        if listener is None:
            return call(host_name=address if _is_this_machine(host) else host)
        try:
            return call(host_name=address, port=listener[1], master_listen_fd=listener[0])
        except TypeError:  # a PyTorch from before 2.1, or arguments that are wrong anyway
            os.close(listener[0])
            return call()

    __init__.__doc__ = real.__doc__
    setattr(store, "__init__", __init__)  # noqa: B010


def _listen(address: str, port: int) -> tuple[int, int] | None:
    """Returns the descriptor of a listening socket, and its port."""
    import socket

    try:
        listener = socket.create_server((address, port), backlog=socket.SOMAXCONN)
    except (OSError, OverflowError):
        return None
    listener.setblocking(True)  # whatever the script's default timeout is
    port = listener.getsockname()[1]
    return listener.detach(), port


def _is_this_machine(host: str) -> bool:
    import socket

    if host in ("localhost", "127.0.0.1", socket.gethostname()):
        return True
    try:
        family, kind, _, _, where = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(where)  # only an address of our own can be bound
    except (OSError, UnicodeError):
        return False
    return True
