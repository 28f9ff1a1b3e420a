"""Refuses kinds that Paceline cannot read, and suggests what to use instead."""

from collections.abc import Collection
from difflib import get_close_matches
from unicodedata import normalize

from paceline.api.manifest import API_VERSION, KIND
from paceline.errors import FieldError
from paceline.formats import kueue

_NATIVE_HINT = f"write a {KIND} ({API_VERSION})"
_WORKLOADS = ("Job", "JobSet", "TrainingRuntime")


def check(version: str, kind: str, readable: Collection[tuple[str, str]]) -> None:
    """Raises FieldError, unless an object of this kind may be passed on as a companion."""
    group = version.rpartition("/")[0]
    if versions := [known for known, other in readable if other == kind]:
        article = "an" if kind.startswith(("MPI", "XGB")) else "a"
        problem = f"{article} {kind} has {' or '.join(versions)}, not {version}"
        raise FieldError(("apiVersion",), problem)
    if group == "kustomize.config.k8s.io":
        fix = "pipe `kubectl kustomize DIRECTORY` into `-f -`"
        raise FieldError(("kind",), f"{kind} ({version}) is not supported; {fix}")
    kinds = {known.lower(): known for _, known in readable}
    if meant := kinds.get(normalize("NFKC", kind).lower().strip(" .,;")):
        raise FieldError(("kind",), f"{kind!r} is not supported; did you mean {meant}?")
    if group == kueue.GROUP:
        read = ", ".join(sorted({other for known, other in readable if known.startswith(group)}))
        problem = f"Paceline reads Kueue's {read}; apply this object with kubectl"
        raise FieldError(("kind",), f"{kind} ({version}) is not supported; {problem}")
    is_job = kind.lower().endswith(tuple(map(str.lower, _WORKLOADS))) and group != "batch"
    siblings = [other.lower() for known, other in readable if known == version]
    close = get_close_matches(kind.lower(), siblings, 1, cutoff=0.85)
    if is_job or close or group == API_VERSION.partition("/")[0]:
        hint = f"did you mean {kinds[close[0]]}?" if close else _NATIVE_HINT
        raise FieldError(("kind",), f"{kind} ({version}) is not supported; {hint}")
