"""Keeps a replica's environment and working directory in a file, for `paceline exec`.

The file is JSON: `version`, `cwd` and `env`. In a pod `env` is only what differs from the
container's own, so that no Secret is written down. The supervisor holds the lock beside it.
"""

import contextlib
import fcntl
import json
import os

from paceline.protocol.environment import replica_environment, startup_dir, without_startup
from paceline.protocol.messages import ADDRESS_VARIABLE, RANK_SOCKET_VARIABLE, Order, Setup

from .replica_files import write_atomically

VERSION = 1
FILE, LOCK = "entrance.json", "entrance.lock"


class ExecEnvFile:
    """Keeps the file up to date. A failure to write it does not affect the job."""

    def __init__(self, setup: Setup, order: Order) -> None:
        self._setup, self._written = setup, ""
        self.on_order(order)
        with contextlib.suppress(OSError):
            lock = os.open(os.path.join(setup["scratch"], LOCK), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def on_order(self, order: Order) -> None:
        env = replica_environment(self._setup, order)
        env.pop(RANK_SOCKET_VARIABLE, None)  # the steps and shards of `exec` are not the job's
        # A command under `exec` gets the files that are on disk, and its writes are not the job's.
        ours = startup_dir(self._setup)
        env = {k: v for k, v in env.items() if not (k.startswith("BASH_FUNC_") and ours in v)}
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = without_startup(env["PYTHONPATH"])
        if "PATH" in env:
            env["PATH"] = env["PATH"].removeprefix(f"{ours}/bin:")
        if ADDRESS_VARIABLE in os.environ:
            env = {name: text for name, text in env.items() if os.environ.get(name) != text}
        text = json.dumps({"version": VERSION, "cwd": self._setup["main"]["cwd"], "env": env})
        if text == self._written:
            return
        with contextlib.suppress(OSError):
            write_atomically(os.path.join(self._setup["scratch"], FILE), text)
            self._written = text
