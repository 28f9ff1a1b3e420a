"""The definitions of other systems' job kinds.

The server takes any spec, as the same reader must judge it that judges a file. The status says what
is wrong.
"""

from paceline.backends.kubernetes.conventions import OUR_STATUS
from paceline.formats.integrations.kinds import EDL, ET, KINDS, RUNTIME_KINDS, WRITTEN_AS, Kind
from paceline.installation.crds.job import AGE, definition_of
from paceline.installation.crds.schema import OPEN
from paceline.json_types import Json
from paceline.kube.api import Resource


def served_crds() -> list[Json]:
    return [_definition(kind) for kind in KINDS]


def _definition(kind: Kind) -> Json:
    first, *others = (_in_version(kind, version) for version in kind.versions)
    first["spec"]["versions"] += [
        each["spec"]["versions"][0] | {"storage": False} for each in others
    ]
    first["spec"]["scope"] = "Namespaced" if kind.namespaced else "Cluster"
    return first


def _in_version(kind: Kind, version: str) -> Json:
    fields = {
        "spec": _open_but_for(kind.workers[1:]),
        "status": {"type": "object", "description": "Only the operator writes it.", OPEN: True},
    }
    if kind.versions[1:]:
        about = "The version that it was created in, whose defaults it has."
        fields[WRITTEN_AS] = {"type": "string", "description": about, "default": version}
    about = f"The {kind.name} of {kind.group}, served by Paceline."
    schema = {"type": "object", "description": about, "required": ["spec"], "properties": fields}
    state = ".status.phase" if kind.group in (ET, EDL) else ".status.conditions[-1:].type"
    message = ("Message", "string", f".status.{OUR_STATUS}.message", False)
    scale = {
        "specReplicasPath": "".join(f".{key}" for key in kind.workers),
        "statusReplicasPath": f".status.{OUR_STATUS}.workers",
        "labelSelectorPath": f".status.{OUR_STATUS}.selector",
    }
    return definition_of(
        Resource(f"{kind.group}/{version}", kind.plural, kind.name),
        schema,
        [AGE] if kind in RUNTIME_KINDS else [("State", "string", state, False), AGE, message],
        short_names=list(kind.short_names),
        scale=scale if kind.workers else None,
    )


def _open_but_for(count: tuple[str, ...]) -> Json:
    """The server refuses an empty value where `kubectl scale` looks, unless it may drop that."""
    if not count:
        return {"type": "object", OPEN: True}
    inner = _open_but_for(count[1:]) if count[1:] else {"type": "integer"}
    return {"type": "object", OPEN: True, "properties": {count[0]: inner}}
