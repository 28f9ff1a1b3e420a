"""The native scale request, its status, and a job's progress with its current request."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field
from pydantic import model_validator as validator

from paceline.api.manifest import Count, Manifest, Metadata
from paceline.api.model import Model, NonNegative, Positive, Text, VariableName, matching
from paceline.api.status import Condition, Ranges, Stored, Time, format_time
from paceline.errors import FieldError

REQUEST_KIND = "ScaleRequest"
CHANGES = ("add", "remove", "removeNames", "replicas")

_NAME_RULE = "use lower-case letters, digits, hyphens and dots, with a letter or digit at each end"
_WORD = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"

ObjectName = Annotated[str, Field(max_length=253), matching(rf"{_WORD}(\.{_WORD})*", _NAME_RULE)]


class RequestMetadata(Metadata):
    name: ObjectName | None = None
    generate_name: (
        Annotated[str, Field(max_length=248), matching(rf"{_WORD}(\.{_WORD})*-*", _NAME_RULE)]
        | None
    ) = None


class RequestSpec(Model):
    job: ObjectName = Field(description="The name of a job in the same namespace.")
    role: str | None = Field(
        default=None, description="The role to resize. Unset means the only one, or else worker."
    )
    add: Count | None = Field(default=None, description="How many replicas to add.")
    remove: Count | None = Field(
        default=None, description="How many replicas to remove, highest index first."
    )
    remove_names: Annotated[list[Text], Field(min_length=1)] | None = Field(
        default=None,
        description="The replicas to remove, as ROLE-INDEX or by the name of their host or pod.",
    )
    replicas: Count | None = Field(default=None, description="The size to grow or shrink to.")
    script: Text | None = Field(
        default=None,
        description="A shell line that must succeed before the size changes. It runs in the job's "
        "first replica, with the changed hosts as a last argument: NAME:SLOTS,NAME:SLOTS.",
    )
    env: dict[VariableName, Text] = Field(
        default_factory=dict, max_length=1000, description="Environment variables for the script."
    )
    timeout_seconds: Positive = Field(
        default=60, description="Limits the wait for new replicas, and each try of the script."
    )
    backoff_limit: NonNegative = Field(
        default=0, description="How many times a script that fails is tried again."
    )

    @validator(mode="after")
    def _asks_for_one_change(self) -> Self:
        given = [name for name in CHANGES if name in self.dump()]
        if not given:
            raise FieldError((), f"asks for no change; give one of {', '.join(CHANGES)}")
        if given[1:]:
            raise FieldError(
                (given[1],), f"cannot be combined with {given[0]}; give only one of them"
            )
        return self


class ScaleRequest(Manifest):
    kind: Literal["ScaleRequest"]
    metadata: RequestMetadata
    spec: RequestSpec = Field(description="Which job to resize, and how. It cannot be changed.")


@dataclass(frozen=True)
class RequestStatus(Stored):
    phase: Literal["Pending", "Scaling", "Succeeded", "Failed"] = "Pending"
    reason: str = "Created"
    message: str = ""
    conditions: tuple[Condition, ...] = ()  # in the order in which they came about
    start_time: Time | None = None
    completion_time: Time | None = None
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    @property
    def final(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def with_condition(self, condition: str, reason: str, message: str, now: float) -> Self:
        noted = Condition(condition, "True", reason, message, now)
        return replace(self, reason=reason, message=message, conditions=(*self.conditions, noted))

    def ended(
        self, phase: Literal["Succeeded", "Failed"], reason: str, message: str, now: float
    ) -> Self:
        conditions = tuple(
            replace(each, status="False", last_transition_time=now)
            if each.type == "Scaling"
            else each
            for each in self.conditions
        )
        over = replace(self, phase=phase, conditions=conditions, completion_time=now)
        return over.with_condition(phase, reason, message, now)


@dataclass(frozen=True)
class ScaleProgress(Stored):
    """How far the job's current scale request is.

    It is stored in one write with the job's sizes, so that no request can change them twice.
    """

    request: str  # its uid
    status: RequestStatus  # the request's own status is a copy of this
    # The sizes change on the way into `settling`.
    stage: Literal["preparing", "script", "pausing", "settling", "failing", "over"]
    deadline: Time  # of the stage
    before: Ranges  # the role's replicas
    after: Ranges
    tries: int = 0  # of the script, begun
    hosts: str = ""  # the script's argument
    version: Literal[1] = 1


@dataclass(frozen=True)
class StoredScaleRequest:
    """A scale request as a back end stores it."""

    uid: str
    created: float
    request: ScaleRequest
    status: RequestStatus

    def view(self) -> dict[str, Any]:
        """Returns the object that users see."""
        view = self.request.dump()
        view["metadata"] |= {"uid": self.uid, "creationTimestamp": format_time(self.created)}
        return view | {"status": self.status.dump()}
