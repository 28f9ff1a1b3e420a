"""Chooses the back end that a command or a `paceline.Client` works with.

To add a back end, write its `Target` and its `Client`, and add a row to `_BACK_ENDS`.
"""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from paceline.client.base import Client
from paceline.errors import FieldError, InputError
from paceline.json_types import Json

if TYPE_CHECKING:
    from paceline.api.manifest import Job
    from paceline.client.standalone.stdin import StdinForwarder
    from paceline.formats.bundle import Bundle
    from paceline.protocol.commands.torchrun import Torchrun

Warn = Callable[[str], None]


class Target(Protocol):
    """Where jobs run, and how to prepare a job for that place.

    It is separate from `Client` because `paceline validate` must work without a connection.
    A submission is what travels with a manifest. Its field `objects`, if present, lists the other
    objects that are created with the jobs. All other fields are private to each back end.
    """

    context: str  # as the user gave it; empty for this machine
    namespace: str | None  # None if the user gave none

    def connect(self, warn: Warn) -> Client:
        """Returns a new client, which reports through `warn` what does not stop a call."""

    def may_have_jobs(self) -> bool:
        """Returns False if there is certainly no job, so that connecting is needless."""

    def submission(
        self, workdir: str | None, mounts: Sequence[str], ignore_resources: bool
    ) -> Json:
        """Returns what a job gets from its submitter. Raises InputError for an unsupported flag."""

    def with_other_objects(self, submission: Json, bundle: "Bundle") -> Json:
        """Returns the submission with the Secrets and other objects that came with the jobs.

        It adds a warning to the bundle for each object that this back end cannot have.
        """

    def validate(self, job: "Job", submission: Json) -> list[FieldError]:
        """Raises FieldError if this back end can never run the job. Returns warnings."""

    def script_role(
        self, call: "Torchrun", image: str | None, workdir: str | None, submission: Json, warn: Warn
    ) -> Json:
        """Returns the role that runs a torchrun command line, with this back end's defaults.

        Raises InputError or TorchrunError.
        """

    def attach_terminal(
        self, submission: Json, size: list[int] | None
    ) -> contextlib.AbstractContextManager["StdinForwarder | None"]:
        """Changes the submission so that the job gets our standard input and terminal size.

        `size` is rows and columns. The context gives None if this back end cannot forward input.
        """


def _local(context: str, namespace: str | None) -> Target:
    from paceline.client.standalone.target import LocalTarget

    return LocalTarget(context, namespace)


def _kubernetes(context: str, namespace: str | None) -> Target:
    from paceline.client.kubernetes.target import ClusterTarget

    return ClusterTarget(context, namespace)


# The first pattern that matches the whole context wins.
_BACK_ENDS = [("", _local), ("(?s).+", _kubernetes)]


def target_of(context: str | None, namespace: str | None) -> Target:
    """Returns the target for the values of --context and --namespace."""
    context = context or ""
    make = next(make for pattern, make in _BACK_ENDS if re.fullmatch(pattern, context))
    return make(context, namespace)


def check_workdir(workdir: str | None) -> None:
    if workdir is not None and not os.path.isdir(workdir):
        raise InputError(f"--workdir {workdir}: there is no such directory")
