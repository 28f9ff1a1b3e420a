"""What all parts of the operator share while it leads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paceline.backends.kubernetes.events import Events
from paceline.backends.kubernetes.replicas.pod_spec import Installation
from paceline.controller.workqueue import JobQueue
from paceline.json_types import Json
from paceline.kube.api import Api
from paceline.kube.cache import Cache


@dataclass(frozen=True)
class Context:
    api: Api
    namespaces: Sequence[str]  # that are watched; empty for all namespaces
    installation: Installation
    leads: Callable[[], bool]
    queue: JobQueue
    events: Events
    jobs: Cache[Json]  # indexed by `job_object.key_of`

    def job_named(self, key: str) -> Json | None:
        return next(iter(self.jobs.with_key(key)), None)
