"""Computes a replica's pod from its role: the template, the short fields and `knownAs`."""

from dataclasses import dataclass
from decimal import Decimal

from paceline.api.manifest import Job
from paceline.api.pod import Container, PodTemplate, Variable
from paceline.api.quantities import parse_quantity
from paceline.api.status import Slot
from paceline.protocol.messages import KEEP_STATE_VARIABLE

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_MAX_LABEL = 63


@dataclass(frozen=True)
class Pod:
    template: PodTemplate
    main: Container
    main_at: int | None  # its place among the template's containers
    guessed: bool  # several containers, and nothing says which is the main one

    @property
    def command(self) -> list[str]:
        return [*self.main.command, *self.main.args] if self.main.command else []

    @property
    def resources(self) -> dict[str, Decimal]:
        """What one replica needs. As on a cluster, a limit replaces a missing request."""
        containers = self.template.spec.containers
        total: dict[str, Decimal] = {}
        for container in [self.main, *(c for at, c in enumerate(containers) if at != self.main_at)]:
            for name, amount in (container.resources.limits | container.resources.requests).items():
                total[name] = total.get(name, 0) + parse_quantity(amount)
        return total


def env_of(job: Job, role_name: str) -> dict[str, str]:
    """Returns the environment variables that a role's short fields and `keepState` set."""
    role, directory = job.spec.roles[role_name], job.spec.keep_state
    return role.env | ({KEEP_STATE_VARIABLE: directory} if directory and not role.helper else {})


def pod_of(job: Job, role_name: str) -> Pod:
    role = job.spec.roles[role_name]
    template = role.pod
    names = [container.name for container in template.spec.containers]
    wanted = [role.main_container, template.metadata.annotations.get(_DEFAULT_CONTAINER)]
    wanted += ["main", job.spec.framework, role_name, "trainer", "train"]
    named = next((names.index(name) for name in wanted if name in names), None)
    at = (named or 0) if names else None
    main = Container() if at is None else template.spec.containers[at]
    env = env_of(job, role_name)
    variables = [Variable(name=name, value=value) for name, value in env.items()]
    requests = main.resources.requests | role.resources
    overlaid = {
        **({"command": role.command, "args": []} if role.command else {}),
        "env": [*(variable for variable in main.env if variable.name not in env), *variables],
        "working_dir": role.working_dir or main.working_dir,
        "resources": main.resources.model_copy(update={"requests": requests}),
    }
    return Pod(template, main.model_copy(update=overlaid), at, named is None and len(names) > 1)


def _filled(text: str, job: Job, slot: Slot) -> str:
    for name, value in {"JOB": job.name, "ROLE": slot[0], "INDEX": str(slot[1])}.items():
        text = text.replace(f"$(PACELINE_{name})", value)
    return text


def labels_of(job: Job, slot: Slot) -> dict[str, str]:
    if not (known := job.spec.roles[slot[0]].known_as):
        return {}
    labels = known.labels | ({} if slot[1] else known.labels_of_first)
    return {key: _filled(value, job, slot) for key, value in labels.items()}


def host_of(job: Job, slot: Slot) -> tuple[str, str]:
    """Returns the host name and the subdomain. Both are empty if either is too long for DNS."""
    known = job.spec.roles[slot[0]].known_as
    name, _, subdomain = _filled(known.host or "" if known else "", job, slot).partition(".")
    return (name, subdomain) if max(len(name), len(subdomain)) <= _MAX_LABEL else ("", "")
