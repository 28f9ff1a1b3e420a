"""What `paceline.Client` returns. `docs/reference/python.md` describes it, and it is public."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from paceline.client.base import FINAL
from paceline.errors import PacelineError
from paceline.json_types import Json

Phase = Literal[
    "Queued", "Starting", "Running", "Restarting", "Scaling", "Suspended", "Succeeded", "Failed"
]


@dataclass(frozen=True, kw_only=True)
class RoleStatus:
    """Counts of a role's replicas."""

    desired: int
    active: int
    succeeded: int
    failed: int


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The latest step that was seen, in whichever round."""

    step: int
    total: int | None
    rate: float | None
    metrics: dict[str, float]
    time: datetime


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as it was when it was read. `raw` is what `paceline get -o json` prints."""

    name: str
    namespace: str
    uid: str = field(repr=False)
    labels: dict[str, str] = field(repr=False)
    phase: Phase
    reason: str = field(repr=False)
    message: str
    round: int = field(repr=False)
    failures: int = field(repr=False)
    disruptions: int = field(repr=False)
    resizes: int = field(repr=False)
    roles: dict[str, RoleStatus] = field(repr=False)
    progress: Progress | None = field(repr=False)
    exit_code: int | None = field(repr=False)
    creation_time: datetime = field(repr=False)
    start_time: datetime | None = field(repr=False)
    completion_time: datetime | None = field(repr=False)
    deleted: bool = field(repr=False)
    raw: dict[str, Any] = field(repr=False)

    @property
    def finished(self) -> bool:
        """Whether it has succeeded or failed."""
        return self.phase in FINAL

    def __hash__(self) -> int:
        return hash(self.uid)


@dataclass(frozen=True, kw_only=True)
class LogLine:
    """One line of output, without its end. Bytes that are not UTF-8 are replaced."""

    text: str
    rank: int | None
    role: str
    replica: str
    round: int
    time: datetime


@dataclass(frozen=True, kw_only=True)
class Cause:
    """What happened, and to whom, as far as that is known."""

    kind: str
    message: str
    role: str | None
    index: int | None
    rank: int | None
    round: int | None
    exit_code: int | None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Why a job waits, hangs or has failed. `raw` is what `paceline why -o json` prints."""

    cause: Cause
    trace: str = field(repr=False)
    action: str
    advice: str
    raw: dict[str, Any] = field(repr=False)


class JobFailedError(PacelineError):
    """The job has failed, or can no longer reach the phase that was waited for."""

    def __init__(self, message: str, job: Job) -> None:
        super().__init__(message, job)  # both, so that it can be sent between processes
        self.job = job

    def __str__(self) -> str:
        return str(self.args[0])


def job_of(view: Json, *, deleted: bool = False) -> Job:
    metadata, status = view["metadata"], view["status"]
    counts = ("desired", "active", "succeeded", "failed")
    return Job(
        name=metadata["name"],
        namespace=metadata["namespace"],
        uid=metadata["uid"],
        labels=dict(metadata["labels"]),
        phase=status["phase"],
        reason=status["reason"],
        message=status["message"],
        round=status["round"],
        failures=status["counts"]["failures"],
        disruptions=status["counts"]["disruptions"],
        resizes=status["counts"]["resizes"],
        roles={
            name: RoleStatus(**{count: role.get(count, 0) for count in counts})
            for name, role in status["roles"].items()
        },
        progress=_progress(status["progress"]) if status.get("progress") else None,
        exit_code=status.get("exitCode"),
        creation_time=datetime.fromisoformat(metadata["creationTimestamp"]),
        start_time=_time(status.get("startTime")),
        completion_time=_time(status.get("completionTime")),
        deleted=deleted,
        raw=view,
    )


def explanation_of(answer: Json) -> Explanation:
    cause = answer["cause"]
    same = {name: cause[name] for name in ("kind", "message", "role", "index", "rank", "round")}
    return Explanation(
        cause=Cause(**same, exit_code=cause["exitCode"]),
        trace=answer["trace"],
        action=answer["action"],
        advice=answer["advice"],
        raw=answer,
    )


def _time(stamp: str | None) -> datetime | None:
    return datetime.fromisoformat(stamp) if stamp else None


def _progress(progress: Json) -> Progress:
    return Progress(
        step=progress["step"],
        total=progress.get("total"),
        rate=progress.get("rate"),
        metrics=dict(progress.get("metrics", {})),
        time=datetime.fromisoformat(progress["time"]),
    )
