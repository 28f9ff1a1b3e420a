"""What comes with a job besides its manifest. It is stored privately and never shown."""

from dataclasses import dataclass, field
from typing import Any

from paceline.api.scaling import ScaleProgress
from paceline.api.status import Stored


@dataclass(frozen=True)
class Submission:
    cwd: str
    env: dict[str, str] = field(default_factory=dict)
    inherited: dict[str, Any] = field(default_factory=dict)  # see `protocol.Inherited`
    mounts: dict[str, str] = field(default_factory=dict)  # path in the pod -> local directory
    data: dict[str, dict[str, str]] = field(default_factory=dict)  # "Secret/NAME" -> key -> base64
    ignore_resources: bool = False
    gpu_per_rank: bool = False  # if the machine has any


@dataclass(frozen=True)
class Requests(Stored):
    """What users have asked of a job since they wrote its spec."""

    sizes: dict[str, int] = field(default_factory=dict)
    restart: str = ""  # a new token for each request, so that sending one twice is harmless
    stacks: str = ""  # likewise
    cancel: bool = False
    delete: bool = False
    force: bool = False  # no grace period
    rebooted: bool = False  # why it is suspended
    fault: str = ""  # the latest of a drill; see `faults.py`
    vacant: dict[str, str] = field(default_factory=dict)  # ranges of indexes, removed by name
    scaling: ScaleProgress | None = None  # of the latest scale request
