"""The interface to the back end on which a run takes place."""

import contextlib
from abc import ABC, abstractmethod
from pathlib import Path

import psutil

from chaos import processes
from chaos.invariants import Json
from chaos.wrapper import ControllerWrapper
from paceline import Client


class Backend(ABC):
    on_cluster: bool
    device: str  # the resource that simulates GPUs
    client: Client

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.disk = directory / "disk"
        self.wrapper = ControllerWrapper(directory / "wrapper")

    @abstractmethod
    def set_up(self, devices: int) -> contextlib.AbstractContextManager[None]:
        """Sets up the wrapped controller, the small disk and the devices, and restores all."""

    @abstractmethod
    def adapt(self, manifest: Json) -> Json:
        """Returns the manifest, adapted to this back end."""

    @abstractmethod
    def held_by(self, uid: str) -> list[str]:
        """Returns the job's resources, other than processes, that a stopped job must not hold."""

    @abstractmethod
    def leftovers(self) -> list[str]:
        """Returns the resources that must not remain after every job is deleted."""

    def note_warning(self, text: str) -> None:
        with (self.directory / "warnings").open("a") as warnings:
            print(text, file=warnings)

    def job_processes(self, directory: Path) -> list[psutil.Process]:
        """Returns the processes of the jobs whose directory is `directory` or is inside it."""
        return processes.where(
            lambda process: Path(process.environ().get("CHAOS_JOB", "")).is_relative_to(directory)
        )
