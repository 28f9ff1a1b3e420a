"""Translates a pod template into the commands, environments and files of local processes."""

import base64
import os.path
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic import BaseModel

from paceline.api import pod
from paceline.api.manifest import Job
from paceline.api.overlay import host_of, labels_of, pod_of
from paceline.api.status import Slot
from paceline.api.submission import Submission
from paceline.errors import FieldError, spell
from paceline.frameworks import framework_of, role_policy_of
from paceline.frameworks.generic import identity
from paceline.protocol.commands.torchrun import shell_line
from paceline.protocol.messages import Container, Order

Path = tuple[str | int, ...]
# Every machine has these already, and a program would not look for them anywhere else.
_SYSTEM_DIRECTORIES = ("/dev/shm", "/tmp")


@dataclass
class Rendering:
    """The processes and files of one replica. Each `env` holds only what the manifest sets."""

    main: Container
    helpers: list[Container]
    files: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    warnings: list[FieldError] = field(default_factory=list)


def render(job: Job, role: str, index: int, submission: Submission, scratch: str) -> Rendering:
    """Translates the template for one replica. Raises FieldError if the role cannot run here."""
    return _Renderer(job, role, index, submission, scratch).render()


def with_local_paths(
    order: Order, job: Job, slot: Slot, submission: Submission, scratch: str
) -> Order:
    """Returns an order whose paths are rewritten in the same way as the replica's command."""
    mounts, order = _Renderer(job, *slot, submission, scratch).main_mounts(), order.copy()
    if hook := order.get("errand"):
        quoted = {inside: shlex.quote(local) for inside, local in mounts.items()}
        env = {name: _remap(value, mounts) for name, value in hook["env"].items()}
        order["errand"] = {**hook, "line": _remap(hook["line"], quoted), "env": env}
    if mirror := order.get("mirror"):
        order["mirror"] = _remap(mirror, mounts)
    return order


def root_in(scratch: str) -> str:
    """Returns the directory that replaces / in the paths of a framework's files."""
    return os.path.join(scratch, "root")


def _ignored_fields(value: object, path: Path) -> Iterator[Path]:
    if isinstance(value, BaseModel):
        # A container's ports only say where it listens, which it does here too.
        yield from ((*path, name) for name in value.model_extra or () if name != "ports")
        for name, info in type(value).model_fields.items():
            yield from _ignored_fields(getattr(value, name), (*path, info.alias or name))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _ignored_fields(item, (*path, at))


def _expand(text: str, variables: dict[str, str], *, as_kubernetes: bool) -> str:
    """Expands `$(NAME)`. Kubernetes also turns `$$` into `$`, but a role's own fields do not."""

    def fill(match: re.Match[str]) -> str:
        if as_kubernetes:
            return "$" if match[0] == "$$" else variables.get(match["name"], match[0])
        if match["name"] not in variables:
            return match[0]
        return match[0][1:] if match[0].startswith("$$") else variables[match["name"]]

    escape = r"\$\$|" if as_kubernetes else r"\$?"
    return re.sub(escape + r"\$\((?P<name>[^()]*)\)", fill, text)


class _Renderer:
    def __init__(self, job: Job, role: str, index: int, submission: Submission, scratch: str):
        self._job, self._role, self._index = job, role, index
        self._submission, self._scratch = submission, scratch
        self._pod = pod_of(job, role)
        self._at: Path = ("spec", "roles", role)
        self._files: dict[str, str] = {}
        self._directories: list[str] = []
        self._ignored = [spell(path) for path in _ignored_fields(self._pod.template, ())]

    def render(self) -> Rendering:
        spec, base = self._pod.template.spec, (*self._at, "template", "spec")
        if not self._pod.command and role_policy_of(self._job, self._role).needs_command:
            raise FieldError(
                self._at,
                "has no command, and an image's entrypoint is not known locally; "
                "add `command`, or pass --command",
            )
        others = [("initContainers", at, each) for at, each in enumerate(spec.init_containers)]
        others += [
            ("containers", at, each)
            for at, each in enumerate(spec.containers)
            if at != self._pod.main_at
        ]
        helpers = []
        for kind, at, container in others:
            sidecar = kind == "containers" or container.restart_policy == "Always"
            if container.command:
                helpers.append(self._container(container, (*base, kind, at), sidecar=sidecar))
            else:
                self._ignored.append(f"the container {container.name} (it has no command)")
        main = self._container(self._pod.main, (*base, "containers", self._pod.main_at or 0))
        return Rendering(main, helpers, self._files, self._directories, self._warnings())

    def main_mounts(self) -> dict[str, str]:
        return self._mounts(self._pod.main, self._at)

    def _warnings(self) -> list[FieldError]:
        problems = []
        if self._ignored:
            problems.append("has no effect locally: " + ", ".join(dict.fromkeys(self._ignored)))
        if self._pod.guessed:
            name = self._pod.main.name
            problems.append(
                f"{name} is taken as the main container; `mainContainer` can name another"
            )
        return [FieldError((*self._at, "template"), problem) for problem in problems]

    def _container(self, container: pod.Container, at: Path, *, sidecar: bool = False) -> Container:
        role = self._job.spec.roles[self._role]
        is_main = container is self._pod.main
        mounts = self._mounts(container, at)
        env = identity(self._job.name, self._role, self._index)
        for position, source in enumerate(container.env_from):
            references = {"Secret": source.secret_ref, "ConfigMap": source.config_map_ref}
            for kind, reference in references.items():
                if reference:
                    data = self._data(
                        kind, reference.name, reference.optional, (*at, "envFrom", position)
                    )
                    env |= {source.prefix + key: _text(value) for key, value in data.items()}
        for position, variable in enumerate(container.env):
            if variable.value_from is None:
                exact = not (is_main and variable.name in role.env)
                env[variable.name] = _expand(
                    _remap(variable.value, mounts), env, as_kubernetes=exact
                )
            elif (value := self._value(variable.value_from, (*at, "env", position))) is not None:
                env[variable.name] = value
        words = [*container.command, *container.args]
        if (line := shell_line(words)) is not None:
            for inside, local in mounts.items():
                if shlex.quote(local) != local and _remap(words[line], {inside: ""}) != words[line]:
                    problem = (
                        f"cannot put {local!r} for {inside} into a shell command; "
                        "mount a path without special characters"
                    )
                    raise FieldError(self._at, problem)
        exact = not (is_main and role.command)
        return Container(
            name=container.name,
            command=[_expand(_remap(word, mounts), env, as_kubernetes=exact) for word in words],
            env=env,
            cwd=os.path.normpath(
                os.path.join(self._submission.cwd, _remap(container.working_dir, mounts))
            ),
            sidecar=sidecar,
        )

    def _data(self, kind: str, name: str, optional: bool, at: Path) -> dict[str, str]:
        if f"{kind}/{name}" not in self._submission.data and not optional:
            raise FieldError(
                at, f"the {kind} {name} is not in the file; add it, or pass it with -f"
            )
        return self._submission.data.get(f"{kind}/{name}", {})

    def _value(self, source: pod.VariableSource, at: Path) -> str | None:
        references = {"Secret": source.secret_key_ref, "ConfigMap": source.config_map_key_ref}
        for kind, reference in references.items():
            if reference:
                data = self._data(kind, reference.name, reference.optional, at)
                if reference.key not in data and not reference.optional:
                    raise FieldError(at, f"the {kind} {reference.name} has no key {reference.key}")
                return _text(data[reference.key]) if reference.key in data else None
        return self._field(source.field_ref.field_path, at) if source.field_ref else None

    def _field(self, path: str, at: Path) -> str:
        job, metadata, slot = self._job, self._pod.template.metadata, (self._role, self._index)
        if keyed := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
            known = labels_of(job, slot) if keyed[1] == "labels" else {}
            return str((getattr(metadata, keyed[1]) | known).get(keyed[2], ""))
        name = host_of(job, slot)[0] or f"{job.name}-{self._role}-{self._index}"
        fields = {
            "metadata.name": name,
            "metadata.uid": name,
            "metadata.namespace": job.namespace,
            "spec.nodeName": "localhost",
            "spec.serviceAccountName": "default",
            **{f"status.{each}": "127.0.0.1" for each in ("podIP", "podIPs", "hostIP", "hostIPs")},
        }
        if path not in fields:
            raise FieldError(at, f"unknown fieldPath {path}; use one of {', '.join(fields)}")
        return fields[path]

    def _mounts(self, container: pod.Container, at: Path) -> dict[str, str]:
        mounts = dict(self._submission.mounts)
        volumes = {each.name: (n, each) for n, each in enumerate(self._pod.template.spec.volumes)}
        for position, mount in enumerate(container.volume_mounts):
            here, inside = (*at, "volumeMounts", position), os.path.normpath(mount.mount_path)
            if mount.name not in volumes:
                raise FieldError(
                    (*here, "name"), f"the template has no volume {mount.name}; add it"
                )
            number, volume = volumes[mount.name]
            if inside in mounts:
                prefix = f"spec.volumes[{number}]."
                self._ignored = [each for each in self._ignored if not each.startswith(prefix)]
            elif volume.empty_dir is not None and inside in _SYSTEM_DIRECTORIES:
                continue
            elif directory := self._volume(
                volume, (*self._at, "template", "spec", "volumes", number)
            ):
                mounts[inside] = _below(directory, mount.sub_path, here)
                if volume.empty_dir is not None:
                    self._directories.append(mounts[inside])
            else:
                self._ignored.append(
                    f"the volume at {inside} (--mount {inside}=DIR can replace it)"
                )
        folders = framework_of(self._job, self._role).directories(self._job, self._role)
        return mounts | {directory: root_in(self._scratch) + directory for directory in folders}

    def _volume(self, volume: pod.Volume, at: Path) -> str | None:
        if volume.host_path:
            return volume.host_path.path
        directory = os.path.join(self._scratch, "volumes", volume.name)
        if source := volume.secret or volume.config_map:
            kind = "Secret" if volume.secret else "ConfigMap"
            name = source.secret_name or source.name
            data = self._data(kind, name, source.optional, at)
            self._directories.append(directory)
            for item in source.items or [pod.Item(key=key, path=key) for key in data]:
                if item.key in data:
                    self._files[_below(directory, item.path, at)] = data[item.key]
                elif not source.optional:
                    raise FieldError(at, f"the {kind} {name} has no key {item.key}")
            return directory
        return directory if volume.empty_dir is not None else None


def _below(directory: str, relative: str, at: Path) -> str:
    if relative.startswith("/") or ".." in relative.split("/"):
        raise FieldError(at, f"{relative} must be a relative path without ..")
    return os.path.normpath(os.path.join(directory, relative))


def _text(encoded: str) -> str:
    return base64.b64decode(encoded).replace(b"\0", b"").decode(errors="surrogateescape")


def _remap(text: str, mounts: dict[str, str]) -> str:
    """Rewrites the mounted paths in a text, because only root could really mount them."""
    if not mounts:
        return text
    paths = "|".join(map(re.escape, sorted(mounts, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./)}}~-])(?:{paths})(?![\w.-])", lambda m: mounts[m[0]], text)
