"""Decides what to do when the API server refuses to create a job's pods."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from paceline.api.plan import Plan, RolePlan
from paceline.api.quantities import parse_quantity
from paceline.api.status import Phase, Status
from paceline.lifecycle.failures.failure_policy import backoff_delay
from paceline.lifecycle.pods.replica import PodReplica

QUOTA_CHECK_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 10.0
_MAX_MESSAGE = 300
_QUOTA = re.compile(r"exceeded quota: (?P<quota>[^,]+), requested: (?P<each>\S+), used: ")
_MALFORMED = re.compile(r'cannot be handled as a Pod|^Pod "[^"]*" is invalid: ')
_POD_NAME = re.compile(r'^\w+ "[^"]*" is (forbidden|invalid): ')


def brief(message: str) -> str:
    """Returns a message from Kubernetes as one line that is short enough for a status."""
    text = " ".join(message.split())
    return text if len(text) <= _MAX_MESSAGE else text[: _MAX_MESSAGE - 3] + "..."


@dataclass(frozen=True)
class QuotaShortage:
    """A ResourceQuota is too small for a job's minimum size."""

    quota: str
    needed: dict[str, Decimal]
    message: str

    @staticmethod
    def of(refusal: str, refused: str, roles: Mapping[str, RolePlan]) -> "QuotaShortage | None":
        """Reads the refusal of a pod of the role `refused`. Returns None if no quota caused it."""
        if not (found := _QUOTA.search(refusal)):
            return None
        needed = {}
        for name, _, amount in (item.partition("=") for item in found["each"].split(",")):
            needed[name] = parse_quantity(amount) * roles[refused].least + sum(
                _use(name, role) * role.least for other, role in roles.items() if other != refused
            )
        pods = sum(role.least for role in roles.values())
        message = f"{refusal}; no pod is held until all {pods} fit"
        return QuotaShortage(found["quota"], needed, message)

    def continues(self, quotas: Iterable[dict[str, Any]]) -> bool:
        """Returns whether the job still does not fit into its namespace's ResourceQuotas."""
        for quota in quotas:
            if quota["metadata"]["name"] == self.quota:
                hard, used = (quota.get("status", {}).get(part, {}) for part in ("hard", "used"))
                return any(
                    parse_quantity(hard[name]) - parse_quantity(used.get(name, 0)) < amount
                    for name, amount in self.needed.items()
                    if name in hard
                )
        return False


def _use(name: str, role: RolePlan) -> Decimal:
    """Returns a lower bound of what the quota counts for one pod. A limit is at least a request."""
    if name in ("pods", "count/pods"):
        return Decimal(1)
    return role.resources.get(re.sub(r"^(requests|limits)\.", "", name), Decimal(0))


@dataclass
class Refusals:
    """The refusals of one job's pods."""

    invalid: str = ""  # why no pod of the job can ever be created
    shortage: QuotaShortage | None = None  # while this is set, no pod is created
    _shortages: int = 0
    # By role. After a refusal, only one replica of the role tries again.
    _retrying: dict[str, PodReplica] = field(default_factory=dict)

    def share(self, replica: PodReplica) -> bool:
        """Returns whether another pod's refusal keeps a replica from trying, and copies that."""
        retrying = self._retrying.get(replica.slot[0], replica)
        if self.shortage or retrying is not replica:
            refusal = self.shortage.message if self.shortage else retrying.creation.refusal
            replica.creation.refusal = refusal
            return True
        if not replica.needs_pod:
            replica.creation.refusal = ""
        return False

    def note_refusal(self, replica: PodReplica, code: int, message: str, now: float) -> None:
        """Takes the HTTP status and the message with which the API server has refused a pod."""
        role, creation = replica.slot[0], replica.creation
        why = _POD_NAME.sub("", message)  # so that every attempt leads to the same status
        creation.refusal = brief(f"its pod was refused: {why}")
        creation.refusals += 1
        creation.not_before = now + min(0.5 * creation.refusals, _LONGEST_RETRY_SECONDS)
        self._retrying.setdefault(role, replica)
        # Policies and quotas can change, but a template and the schema of a pod cannot.
        if code in (400, 422) and _MALFORMED.search(message):
            self.invalid = brief(f"spec.roles.{role}.template: {why}")

    def end_retry(self, replica: PodReplica) -> bool:
        """Returns whether the other replicas of the role may try again, after this replica has."""
        role = replica.slot[0]
        if self._retrying.get(role) is not replica or not (replica.pod or replica.forget):
            return False
        del self._retrying[role]
        return True

    def begin_shortage(
        self, replica: PodReplica, plan: Plan, status: Status, replicas: Iterable[PodReplica]
    ) -> float | None:
        """Sets `shortage` if a quota keeps a job that has never run from reaching its minimum size.

        Returns the seconds after which to check the quota, or None if no shortage begins.
        """
        role, group = replica.slot[0], status.group
        has_run = (group and group.running) or status.internal.pending_phase is not Phase.STARTING
        # By the second refusal, the pods that were requested at the same time have been created.
        is_settled = self._retrying.get(role) is replica and replica.creation.refusals >= 2
        if self.shortage or has_run or not is_settled:
            return None
        if sum(r.slot[0] == role and r.pod is not None for r in replicas) < plan.roles[role].least:
            self.shortage = QuotaShortage.of(replica.creation.refusal, role, plan.roles)
        if self.shortage is None:
            return None
        self._shortages += 1
        return QUOTA_CHECK_SECONDS + backoff_delay(self._shortages)
