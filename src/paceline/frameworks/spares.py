"""Refuses spares for a role in which one replica cannot take the place of another."""

import json

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError


def check(job: Job, name: str, policy: RolePolicy) -> None:
    role = job.spec.roles[name]
    if policy.helper or policy.duty == "launcher":
        why = f"a {'helper' if policy.helper else 'launcher'} cannot have spares"
    elif policy.restarts_alone:
        why = "the replicas of this role restart alone, so no spare can take the place of one"
    elif job.spec.autoscale:
        why = "with autoscale: true, all capacity that the job gets goes to its members"
    elif policy.needs_command and not pod_of(job, name).command:
        why = "a spare waits before it runs the role's command, and this role has no `command`"
    elif role.known_as or "$(PACELINE_INDEX)" in json.dumps(role.dump()):
        field = "knownAs" if role.known_as else "$(PACELINE_INDEX)"
        why = f"{field} ties each replica to its index, so no spare can take the place of one"
    else:
        return
    raise FieldError(("spec", "roles", name, "spares"), f"{why}; remove the spares")
