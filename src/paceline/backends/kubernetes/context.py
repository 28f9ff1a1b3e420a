"""What all parts of the operator share while it leads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from paceline.backends.kubernetes.events import Events
from paceline.backends.kubernetes.replicas.pod_spec import Installation
from paceline.controller.workqueue import JobQueue
from paceline.json_types import Json
from paceline.kube.api import Api
from paceline.kube.cache import Cache


@dataclass(frozen=True, kw_only=True)
class Context:
    api: Api
    namespaces: Sequence[str]  # that are watched; empty for all namespaces
    installation: Installation
    leads: Callable[[], bool]
    queue: JobQueue
    events: Events
    jobs: Cache[Json]
    jobs_by_name: Mapping[str, Json]  # by `job_object.key_of`
