"""Fills in a role's `knownAs` for one replica."""

from paceline.api.manifest import Job
from paceline.api.status import Slot

_MAX_LABEL = 63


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
    """A host name and a subdomain, or empty text. Names that are too long for DNS are dropped."""
    known = job.spec.roles[slot[0]].known_as
    name, _, subdomain = _filled(known.host or "" if known else "", job, slot).partition(".")
    return (name, subdomain) if max(len(name), len(subdomain)) <= _MAX_LABEL else ("", "")
