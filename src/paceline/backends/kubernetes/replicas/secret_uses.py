"""Finds where a pod's containers get Secrets and credentials. It never reads a Secret."""

import posixpath
from collections.abc import Iterator

from paceline.json_types import Json
from paceline.supervisor.masking.mask import credentials_of
from paceline.supervisor.masking.redaction import COPY_PREFIX

_SECRETS_STORE = "secrets-store.csi.k8s.io"
_OWN_VOLUMES = ("paceline-credentials", "paceline-archive", "paceline-ssh")


def has_secrets(container: Json, spec: Json) -> bool:
    return bool(
        secret_variables(container) or copies_of_sources(container) or secret_paths(container, spec)
    )


def secret_variables(container: Json) -> list[str]:
    env = container.get("env") or ()
    return [each["name"] for each in env if (each.get("valueFrom") or {}).get("secretKeyRef")]


def copies_of_sources(container: Json) -> list[Json]:
    """Returns entries for `envFrom` from which a supervisor learns the values of those Secrets."""
    used = (each["secretRef"] for each in container.get("envFrom") or () if each.get("secretRef"))
    return [{"prefix": f"{COPY_PREFIX}{at}_", "secretRef": each} for at, each in enumerate(used)]


def secret_paths(container: Json, spec: Json) -> list[str]:
    volumes = {each["name"]: each for each in spec.get("volumes") or ()}
    paths = []
    for mount in container.get("volumeMounts") or ():
        if mount["name"] not in _OWN_VOLUMES:
            for inside in _secret_files(volumes.get(mount["name"], {})):
                is_part = mount.get("subPath") or mount.get("subPathExpr")
                path = posixpath.join(mount["mountPath"], "" if is_part else inside)
                paths.append(posixpath.normpath(path))
    return paths


def written_credentials(container: Json) -> tuple[str, ...]:
    """Returns the credentials that are written in the manifest itself."""
    env = {
        each["name"]: each["value"]
        for each in container.get("env") or ()
        if each.get("value") and not each["name"].startswith("PACELINE_")
    }
    words = [*(container.get("command") or ()), *(container.get("args") or ())]
    return tuple(credentials_of(env, words))


def _secret_files(volume: Json) -> Iterator[str]:
    """Yields the paths of Secrets in a volume. An empty path means the whole volume."""
    if volume.get("secret") or (volume.get("csi") or {}).get("driver") == _SECRETS_STORE:
        yield ""
    for source in (volume.get("projected") or {}).get("sources") or ():
        if secret := source.get("secret"):
            yield from [item["path"] for item in secret.get("items") or ()] or [""]
