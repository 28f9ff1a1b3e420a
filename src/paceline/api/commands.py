"""The commands that a user can give to an existing job, and their effect on it. Pure.

The standalone controller and the Kubernetes client both call `apply_command`, and each stores the
result in its own way. The command types import nothing slow, because every client needs them.
"""

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar, assert_never

from paceline.errors import InputError

if TYPE_CHECKING:
    from paceline.api.manifest import Job
    from paceline.api.status import Status
    from paceline.api.submission import Requests

_Job = TypeVar("_Job", "Job", "Job | None")


def new_token() -> str:
    """Returns an identifier by which a request that is sent twice takes effect only once."""
    return os.urandom(16).hex()


@dataclass(frozen=True)
class Scale:
    """Sets the size of a role. The default role is the only role, or else `worker`."""

    replicas: int
    role: str | None = None


@dataclass(frozen=True)
class Suspend:
    """Stops the ranks and frees the job's resources."""


@dataclass(frozen=True)
class Resume:
    """Lets a suspended job start again."""


@dataclass(frozen=True)
class Restart:
    """Starts a new round, which does not count as a failure."""

    token: str = field(default_factory=new_token)


@dataclass(frozen=True)
class Cancel:
    """Ends the job as Cancelled. With `force`, the ranks get no grace period."""

    force: bool = False


@dataclass(frozen=True)
class Delete:
    """Ends the job, so that it can be removed. With `force`, the ranks get no grace period."""

    force: bool = False


@dataclass(frozen=True)
class DumpStacks:
    """Asks the supervisors for the stack of every rank."""

    token: str = field(default_factory=new_token)


@dataclass(frozen=True)
class InjectFault:
    """Sends a signal, such as "KILL", to a rank of the role's first replica."""

    role: str
    signal: str
    token: str = field(default_factory=new_token)


Command = Scale | Suspend | Resume | Restart | Cancel | Delete | DumpStacks | InjectFault


def apply_command(
    job: _Job, requests: "Requests", status: "Status", command: Command
) -> tuple[_Job, "Requests"]:
    """Returns the job and its requests after the command, or raises PacelineError to refuse it.

    `job` is None if the stored job is invalid, which is possible on a cluster. Applying a command
    again to its own result changes nothing.
    """
    from paceline.api import faults, rules  # slow to import

    if isinstance(command, Cancel):
        return job, replace(requests, cancel=True, force=command.force or requests.force)
    if isinstance(command, Delete):
        return job, replace(requests, delete=True, force=command.force or requests.force)
    if isinstance(command, DumpStacks):
        return job, replace(requests, stacks=command.token)
    if isinstance(command, InjectFault):
        fault = faults.request(status, command.role, command.signal, command.token)
        return job, replace(requests, fault=fault)
    verb = type(command).__name__.lower()
    if job is None:
        raise InputError(f"cannot {verb} the job: it is invalid; `paceline get` says why")
    rules.require_live(job.name, status.phase, verb)
    match command:
        case Scale(replicas, role):
            size = {rules.role_to_scale(job, role, replicas): replicas}
            return job, replace(requests, sizes=requests.sizes | size)
        case Suspend():
            return job.with_run_policy(suspend=True), requests
        case Resume():
            return job.with_run_policy(suspend=False), replace(requests, rebooted=False)
        case Restart(token):
            if job.spec.run_policy.suspend:
                raise InputError(f"{job.name} is suspended; use `paceline resume {job.name}`")
            return job, replace(requests, restart=token)
    assert_never(command)
