"""A workload, and its file format. The manual's page on simulation describes each field."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic import model_validator as validator

from paceline.api.documents import read_documents
from paceline.api.model import GPU, Model, Resources, load
from paceline.api.quantities import parse_quantity
from paceline.errors import FieldError, InputError
from paceline.scheduling.model import Amounts

MAX_SECONDS = 10**9
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
Size = Annotated[int, Field(ge=1, le=10_000)]
Speed = Callable[[int, int], float]  # steps a second, by replicas and the nodes that they span


@dataclass(frozen=True)
class Job:
    name: str
    arrives: float
    steps: float
    speed: Speed
    resources: dict[str, Decimal]  # of one replica
    replicas: int
    least: int
    most: int
    priority: int = 0


@dataclass(frozen=True)
class Workload:
    name: str
    nodes: Sequence[Amounts]
    jobs: Sequence[Job]
    resize_seconds: float = 30
    stop_seconds: float = 0
    checkpoint_seconds: float = 300
    until: float = math.inf
    service: Amounts | None = None  # what one pod of the service needs
    load: Sequence[tuple[float, int]] = ()  # when the service changes to how many pods

    @property
    def resource(self) -> str:
        """The resource whose use is reported."""
        asked = {name for job in self.jobs for name in job.resources}
        return min(asked, key=lambda name: (name != GPU, "/" not in name, name != "cpu", name))


def _sizes_as_numbers(speeds: Any) -> Any:
    if not isinstance(speeds, dict):
        return speeds
    for size in speeds:
        if not (str(size).isascii() and str(size).isdigit() and 0 < int(str(size)[:9]) <= 10_000):
            raise FieldError((str(size),), "is not a number of replicas")
    return {str(int(size)): speed for size, speed in speeds.items()}


class NodeGroup(Model):
    count: Size = 1
    resources: Resources


class JobEntry(Model):
    name: str = ""
    arrives: Seconds = 0
    steps: float = Field(gt=0, le=1e18)
    speeds: Annotated[
        dict[str, Annotated[float, Field(ge=1e-9, le=1e12)]], BeforeValidator(_sizes_as_numbers)
    ] = Field(min_length=1)
    replicas: Size = 1
    min_replicas: Size | None = None
    max_replicas: Size | None = None
    resources: Resources = Field(default={GPU: 1})
    priority: int = 0

    @validator(mode="after")
    def _is_consistent(self) -> "JobEntry":
        if (self.min_replicas or 1) > self.replicas:
            raise FieldError(("minReplicas",), f"is more than replicas, which is {self.replicas}")
        if (self.max_replicas or self.replicas) < self.replicas:
            raise FieldError(("maxReplicas",), f"is less than replicas, which is {self.replicas}")
        if not _amounts(self.resources):
            raise FieldError(("resources",), "a replica must need something")
        return self


class LoadChange(Model):
    at: Seconds
    pods: int = Field(ge=0, le=100_000)


class Service(Model):
    resources: Resources
    load: list[LoadChange]


class WorkloadFile(Model):
    version: int = Field(ge=1, le=1)
    nodes: list[NodeGroup] = Field(min_length=1)
    jobs: list[JobEntry] = Field(min_length=1)
    service: Service | None = None
    resize_seconds: Seconds = 30
    stop_seconds: Seconds = 0
    checkpoint_seconds: float = Field(default=300, gt=0, le=MAX_SECONDS)
    until: float | None = Field(default=None, gt=0, le=MAX_SECONDS)


def read_workload(source: str, data: bytes) -> Workload:
    documents = read_documents(source, data)
    if len(documents) != 1:
        raise InputError(f"{source}: a workload is one document, and this has {len(documents)}")
    try:
        file = load(WorkloadFile, documents[0].value)
    except FieldError as error:
        raise InputError(documents[0].locate(error.path, error.problem)) from None
    jobs = [
        Job(
            name=each.name or f"job-{number}",
            arrives=each.arrives,
            steps=each.steps,
            speed=speed_of({int(size): speed for size, speed in each.speeds.items()}),
            replicas=each.replicas,
            least=each.min_replicas or each.replicas,
            most=each.max_replicas or each.replicas,
            resources=_amounts(each.resources),
            priority=each.priority,
        )
        for number, each in enumerate(file.jobs)
    ]
    return Workload(
        source,
        [_amounts(group.resources) for group in file.nodes for _ in range(group.count)],
        jobs,
        file.resize_seconds,
        file.stop_seconds,
        file.checkpoint_seconds,
        file.until or math.inf,
        _amounts(file.service.resources) if file.service else None,
        [(each.at, each.pods) for each in file.service.load] if file.service else (),
    )


def interpolate(points: Mapping[Any, float], x: float) -> float:
    """Interpolates linearly. Beyond the points, it returns the nearest point's value."""
    xs = sorted(points)
    if (at := bisect_left(xs, x)) in (0, len(xs)):
        return points[xs[min(at, len(xs) - 1)]]
    low, high = xs[at - 1 : at + 1]
    return float(points[low] + (points[high] - points[low]) * (x - low) / (high - low))


def speed_of(speeds: dict[int, float]) -> Speed:
    return lambda size, nodes: interpolate({0: 0.0, **speeds}, size)


def _amounts(resources: Mapping[str, Any]) -> dict[str, Decimal]:
    return {name: amount for name, each in resources.items() if (amount := parse_quantity(each))}
