"""Decides what a submit or a scale request may do, in the same way on every back end. Pure."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from paceline.api.manifest import Job, Manifest
from paceline.api.scaling import ScaleRequest, StoredScaleRequest
from paceline.api.status import Phase
from paceline.errors import FieldError, InputError, NotFoundError
from paceline.json_types import Json

M = TypeVar("M", bound=Manifest)
S = TypeVar("S")
New = TypeVar("New")
Old = TypeVar("Old")
Mode = Literal["apply", "replace", "run"]
Result = Literal["created", "replaced", "configured", "unchanged"]

FROZEN = "cannot change on a job that exists; `apply --replace` starts the job from the beginning"
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"  # no vowels, so no words
_FINAL = (Phase.SUCCEEDED, Phase.FAILED)


@dataclass(frozen=True)
class SubmitRequest(Generic[S]):
    """The arguments of one submit. Each back end has its own type of `submission`."""

    id: str  # the same when the request is sent again, so that no job is created twice
    jobs: list[Json]
    submission: S
    mode: Mode = "apply"
    dry_run: bool = False


@dataclass
class SubmitStep(Generic[New, Old]):
    """What a submit does with one job, in the back end's own types of new and stored job."""

    new: New
    existing: Old | None
    result: Result
    warnings: list[str]

    def reply(self, job: Json) -> Json:
        """Returns the item that `Client.submit` returns for this job."""
        return {"result": self.result, "job": job, "warnings": self.warnings}


@dataclass(frozen=True)
class ExistingJob:
    """The stored job that has the same name as a submitted job."""

    job: Job | None  # None if it is invalid, which is possible only through kubectl
    phase: str
    leaving: bool


@contextlib.contextmanager
def at_position(position: int) -> Iterator[None]:
    """Says which of a request's jobs a FieldError is about."""
    try:
        yield
    except FieldError as error:
        error.job = position
        raise


def named(job: M, entropy: bytes) -> M:
    """Fills in the namespace, and makes a name from `generateName` if there is none."""
    letters = "".join(_NAME_LETTERS[byte % len(_NAME_LETTERS)] for byte in entropy[-5:])
    return job.with_metadata(name=job.metadata.name or job.name + letters, namespace=job.namespace)


def check_unique(job: Job, earlier: list[Job]) -> None:
    if any((other.namespace, other.name) == (job.namespace, job.name) for other in earlier):
        raise FieldError(("metadata", "name"), "two jobs have this name; rename one")


def result_of(job: Job, existing: ExistingJob | None, mode: Mode) -> tuple[Result, list[str]]:
    """Returns what submitting a settled job would do, and warnings. Raises FieldError."""
    if existing is None:
        return "created", []
    final = existing.phase in _FINAL
    if mode == "replace" or existing.leaving or (mode == "run" and final):
        return "replaced", []
    if mode == "run":
        raise FieldError(
            ("metadata", "name"),
            f"the job {job.name} is {existing.phase}; "
            f"choose another name, or end it with `paceline delete {job.name}`",
        )
    if existing.job is None:
        problem = f"the job {job.name} exists and is invalid; `apply --replace` creates it again"
        raise FieldError(("metadata", "name"), problem)
    if path := existing.job.frozen_change(job):
        raise FieldError(path, FROZEN)
    warnings = [f"it has {existing.phase}; `apply --replace` runs it again"] if final else []
    return "unchanged" if job.dump() == existing.job.dump() else "configured", warnings


def result_of_scale_request(
    request: ScaleRequest, existing: StoredScaleRequest | None, mode: Mode
) -> tuple[Result, list[str]]:
    """Returns what applying a scale request would do, and warnings. Raises FieldError."""
    if existing is None or mode == "replace":
        return "replaced" if existing else "created", []
    if request.spec != existing.request.spec:
        raise FieldError(
            ("metadata", "name"),
            "another scale request has this name, and a request cannot be changed; "
            "rename this request, use generateName, or `apply --replace`",
        )
    again = f"it has {existing.status.phase}; `apply --replace` runs it again"
    return "unchanged", [again] if existing.status.final else []


def surviving_sizes(sizes: dict[str, int], old: Job, new: Job) -> dict[str, int]:
    """Returns the requested sizes of the roles whose `replicas` has not changed."""
    before, after = old.spec.roles, new.spec.roles
    return {name: n for name, n in sizes.items() if after[name].replicas == before[name].replicas}


def no_such_job(namespace: str, name: str) -> NotFoundError:
    where = "" if namespace == "default" else f" in the namespace {namespace}"
    return NotFoundError(f"there is no job {name!r}{where}; `paceline get` lists them")


def require_live(name: str, phase: str, verb: str) -> None:
    if phase in _FINAL:
        raise InputError(
            f"cannot {verb} {name}: it has {phase}; run it again with `paceline run`, "
            "or `paceline apply --replace`"
        )


def role_named(job: Job, role_name: str | None) -> str:
    roles = job.spec.roles
    role_name = role_name or (next(iter(roles)) if len(roles) == 1 else "worker")
    if role_name not in roles:
        raise InputError(f"{job.name} has no role {role_name}; name {' or '.join(roles)}")
    return role_name


def role_to_scale(job: Job, role_name: str | None, replicas: int) -> str:
    """Returns the role's name. Raises InputError unless the role may have that size."""
    role_name = role_named(job, role_name)
    if job.spec.autoscale:
        raise InputError(f"{job.name} has autoscale: true, so the scheduler picks its size")
    role = job.spec.roles[role_name]
    if not role.least <= replicas <= role.most:
        raise InputError(
            f"{replicas} is out of range: the role {role_name} of {job.name} can have "
            f"{role.least} to {role.most} replicas (see minReplicas, maxReplicas and --nnodes)"
        )
    return role_name


def index_named(job_name: str, role_name: str, name: str) -> int | None:
    """Returns the index in a replica's name: ROLE-INDEX, its host name or its pod's name."""
    stem = rf"(?:{re.escape(job_name)}-)?{re.escape(role_name)}"
    form = stem + r"-(0|[1-9][0-9]{0,8})(?:-[0-9]+|-[a-z2-7]{6})?"
    return int(found[1]) if (found := re.fullmatch(form, name)) else None
