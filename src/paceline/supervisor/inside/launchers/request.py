"""Receives the supervisor's request to translate a launcher's call, and sends the answer."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ..channel import Channel, flush_output

LOGS = "has no effect here: Paceline keeps each rank's output; see `paceline logs`"


class TranslationRequest:
    def __init__(self, fd: int) -> None:
        self._channel = Channel(fd)
        message, _ = self._channel.receive()
        self.launcher: str = message["launcher"]
        self.arguments: list[str] = message["arguments"]
        self.as_module: bool = message["as_module"]
        self.processes: int = message["processes"]
        self.replicas: int = message["replicas"]
        self.notes: list[str] = []
        # What the call says: how many machines, which of them this is, and the address of one.
        self.nodes: tuple[int, int | None, str] = (1, None, "")
        self.max_restarts: int | None = None

    def load(self, name: str, *needed: str) -> Any:
        """Imports a launcher's module. Without the `needed` parts it might start ranks itself."""
        package = name.partition(".")[0]
        if not importlib.util.find_spec(package):
            self.decline(f"{sys.executable} has no package {package}")
        module = importlib.import_module(name)
        for part in needed:
            if not hasattr(module, part):
                self.decline(f"this version has no {name}.{part}")
        return module

    def count(self, asked: int, machines: int) -> int:
        """Returns how many ranks run here, if the launcher wants `asked` on each of `machines`."""
        count = self.processes if self.processes > 1 else asked
        if count != asked:
            self.notes.append(f"the role's `processes`, {count}, overrides its own count, {asked}")
        if machines != self.replicas:
            self.notes.append(
                f"the role's sizes override its number of machines, {machines}; "
                f"ranks in each replica: {count}"
            )
        return count

    def start(
        self,
        commands: Sequence[list[str]],
        own_arguments: Sequence[str],
        env: Mapping[str, str],
        placed: Mapping[str, str] | None = None,
    ) -> NoReturn:
        """Answers with `commands`, which are by local rank and end in the `own_arguments`."""
        self._end(
            commands=[command[: len(command) - len(own_arguments)] for command in commands],
            own_arguments=len(own_arguments),
            env=dict(env),
            placed=placed or {},
            notes=self.notes,
            nodes=self.nodes,
            max_restarts=self.max_restarts,
        )

    def decline(self, why: str) -> NoReturn:
        self._end(declined=why)

    def _end(self, **answer: Any) -> NoReturn:
        flush_output()
        self._channel.send(**answer)
        os._exit(0)
