"""Builds a pod template from several sources, and remembers the origin of each part."""

from typing import Any

from paceline.api.documents import Path
from paceline.api.model import load
from paceline.api.pod import Container, PodTemplate
from paceline.errors import FieldError
from paceline.json_types import Json

CONTAINERS = ("initContainers", "containers")
# The lists that are merged, and by which field. Any other is replaced.
_KEYS = dict.fromkeys(
    (*CONTAINERS, "env", "volumes", "imagePullSecrets", "schedulingGates"), "name"
) | {"volumeMounts": "mountPath"}


def _plain(value: Any) -> Any:
    """Returns a copy without the fields that are None."""
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items() if inner is not None}
    return [_plain(each) for each in value] if isinstance(value, list) else value


class Pod:
    def __init__(self, template: Json, at: Path, main: str) -> None:
        """`main` names the main container. If there is no such container, the first is used."""
        names = [each.name for each in load(PodTemplate, template, at).spec.containers]
        if not names:
            raise FieldError(at, "has no container; add spec.containers")
        self.value: Json = _plain(template)
        self.main_at: Path = ("spec", "containers", names.index(main) if main in names else 0)
        self.origins: dict[Path, Path] = {(): at}

    def get(self, path: Path) -> Any:
        value = self.value
        for key in path:
            value = value[key]  # type: ignore[index]
        return value

    @property
    def main(self) -> Container:
        return load(Container, self.get(self.main_at), self.origin(self.main_at))

    def origin(self, path: Path) -> Path:
        known = max((each for each in self.origins if path[: len(each)] == each), key=len)
        return (*self.origins[known], *path[len(known) :])

    def put(self, path: Path, value: Any, origin: Path) -> None:
        self.get(path[:-1])[path[-1]] = _plain(value)
        self.origins = {p: o for p, o in self.origins.items() if p[: len(path)] != path}
        self.origins[path] = origin

    def insert(self, path: Path, value: Json, origin: Path, place: int | None = None) -> Path:
        """Inserts a value into the list at `path`, by default at its end."""
        items, depth = self.get(path[:-1]).setdefault(path[-1], []), len(path)
        place = len(items) if place is None else place
        before = {at: self.origin((*path, at)) for at in range(place, len(items))}
        self.origins |= {(*path, at): each for at, each in before.items()}

        def moved(p: Path) -> Path:
            is_behind = p[:depth] == path and len(p) > depth and p[depth] in before
            return (*path, int(p[depth]) + 1, *p[depth + 1 :]) if is_behind else p

        self.origins = {moved(p): each for p, each in self.origins.items()}
        items.insert(place, None)
        self.put((*path, place), value, origin)
        return (*path, place)

    def patch(self, template: Json, origin: Path) -> None:
        load(PodTemplate, template, origin)
        self.merge((), template, origin)

    def patch_main(self, fields: Json, origin: Path) -> None:
        load(Container, fields, origin)
        self.merge(self.main_at, fields, origin)

    def merge(self, path: Path, patch: Json, origin: Path) -> None:
        """Applies a strategic merge patch, as Kubernetes does."""
        for key, value in _plain(patch).items():
            here, there = (*path, key), (*origin, key)
            if isinstance(value, dict) and isinstance(self.get(path).get(key), dict):
                self.merge(here, value, there)
            elif isinstance(value, list) and key in _KEYS:
                for at, item in enumerate(value):
                    self.merge_item(here, item, (*there, at))
            else:
                self.put(here, value, there)

    def merge_item(self, path: Path, item: Any, origin: Path) -> None:
        field, key = path[-1], _KEYS[str(path[-1])]
        items = self.get(path[:-1]).get(field, [])
        if not isinstance(items, list) or not all(isinstance(each, dict) for each in items):
            raise FieldError(self.origin(path), f"must be a list of mappings, each with a {key}")
        if not isinstance(item, dict) or key not in item:
            raise FieldError(origin, f"must be a mapping with a {key}")
        known = [each.get(key) for each in items]
        if item[key] in known and field in CONTAINERS:
            self.merge((*path, known.index(item[key])), item, origin)
        elif item[key] in known:
            self.put((*path, known.index(item[key])), item, origin)
        elif field in CONTAINERS:
            has = ", ".join(filter(None, known)) or "none"
            raise FieldError((*origin, key), f"is not among the runtime's {field}: {has}")
        else:
            self.insert(path, item, origin)
