"""A run on this machine. It has private mount and network namespaces, and owns all in them."""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

import paceline
from chaos import disk, processes
from chaos.backend import Backend
from chaos.invariants import Json
from paceline.home import Home

SHARED_MEMORY = Path("/dev/shm")
_SET_FLAGS, _UP = 0x8914, 0x1  # SIOCSIFFLAGS, IFF_UP


class LocalBackend(Backend):
    on_cluster = False
    device = "nvidia.com/gpu"

    @contextlib.contextmanager
    def set_up(self, devices: int) -> Iterator[None]:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for name in [name for name in os.environ if name.startswith(("PACELINE_", "CUDA_"))]:
            del os.environ[name]
        # A client passes PYTHONPATH to the controllers that it starts, if Paceline is on it.
        source = Path(paceline.__file__).parents[1]
        os.environ["PYTHONPATH"] = f"{self.wrapper.directory}{os.pathsep}{source}"
        os.environ["PACELINE_HOME"] = str(self.disk / "home")
        with disk.mounted(self.disk), disk.mounted(SHARED_MEMORY):
            self._home = Home()
            start = ["controller", "start", "--capacity", f"{self.device}={devices}"]
            try:
                subprocess.run(
                    [sys.executable, "-m", "paceline", *start],
                    check=True,
                    stdout=subprocess.DEVNULL,
                )
                with paceline.Client(context="", on_warning=self.note_warning) as self.client:
                    yield
            finally:
                self._clean_up()

    def adapt(self, manifest: Json) -> Json:
        return manifest

    def held_by(self, uid: str) -> list[str]:
        return [f"shared memory {path}" for path in SHARED_MEMORY.glob(f"*{uid}*")]

    def leftovers(self) -> list[str]:
        controller = self.wrapper.controller()
        ports = (each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN)
        files = [*Path(self._home.runtime).iterdir(), *Path(self._home.state).glob("jobs/*")]
        kept = (self._home.api_socket, self._home.supervisor_socket)
        return [
            *(f"process {processes.describe(p)}" for p in self._processes() if p != controller),
            *(f"port {each.laddr[1]}" for each in ports if each.laddr),
            *(f"shared memory {path}" for path in SHARED_MEMORY.iterdir()),
            *(f"file {path}" for path in files if str(path) not in kept),
        ]

    def _processes(self) -> list[psutil.Process]:
        """Returns the processes in the run's namespace, all of which the run has started."""
        ours = processes.namespace(os.getpid(), "mnt")
        return processes.where(
            lambda each: each.pid != os.getpid() and processes.namespace(each.pid, "mnt") == ours
        )

    def _clean_up(self) -> None:
        while left := self._processes():
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        shutil.copytree(self._home.state, self.directory / "state", symlinks=True)
        shutil.rmtree(self._home.runtime, ignore_errors=True)
