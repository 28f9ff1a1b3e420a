"""Usage: python3 -m paceline.installation.inject DEST [ARCHIVE WORKDIR]

The init container of a job's pods. It copies the supervisor's bundle into DEST, unless that is "-",
and unpacks the .tar.gz ARCHIVE into WORKDIR. Every pod waits for it, so it imports very little.

The main container may run as any other user, and Kubernetes may run an init container again.
"""

import contextlib
import io
import os
import sys

from paceline.errors import InputError, PacelineError

_BUNDLE = os.path.join(sys.prefix, "bundle")


def copy_bundle(bundle: str, destination: str) -> None:
    for entry in os.scandir(bundle):
        target = os.path.join(destination, entry.name)
        if entry.is_dir():
            _make_directory(target, 0o755)
            copy_bundle(entry.path, target)
        else:
            with open(entry.path, "rb") as source:
                _write(source, target, 0o755 if entry.stat().st_mode & 0o100 else 0o644)


def unpack(archive: str, workdir: str) -> None:
    """Writes nothing outside `workdir`. tarfile's own filters are missing before Python 3.11.4."""
    import tarfile
    import zlib

    try:
        with tarfile.open(archive, "r:gz") as packed:
            for member in packed:
                target = _target_path(member.name, workdir)
                if member.isdir():
                    _make_directory(target, 0o777)
                elif member.issym():
                    _remove(target)
                    os.symlink(member.linkname, target)
                elif member.isfile() or member.islnk():
                    source = packed.extractfile(member)
                    assert isinstance(source, io.BufferedIOBase)
                    _write(source, target, 0o777 if member.mode & 0o100 else 0o666)
                else:
                    raise InputError(
                        f"{member.name} in the archive is not a file, directory or link"
                    )
    except (tarfile.TarError, zlib.error, EOFError, KeyError) as error:
        raise InputError(f"{archive} is not a valid .tar.gz: {error}") from None


def _target_path(name: str, workdir: str) -> str:
    """Returns where a member goes. It creates the parents, and never follows a link."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise InputError(f"{name} in the archive is outside the working directory")
    path = workdir
    for part in parts:
        if path != workdir and os.path.islink(path):
            raise InputError(f"{name} in the archive is behind a symbolic link")
        _make_directory(path, 0o777)
        path = os.path.join(path, part)
    return path


def _make_directory(path: str, mode: int) -> None:
    # A directory that exists, such as the volume itself, may belong to another user.
    if not os.path.isdir(path):
        os.mkdir(path)
        # The kept bit is how a pod's fsGroup reaches new files.
        os.chmod(path, mode | os.stat(path).st_mode & 0o2000)


def _write(source: io.BufferedIOBase, path: str, mode: int) -> None:
    _remove(path)  # rather than overwrite a program that is running, or follow a link
    with open(path, "xb") as target:
        os.fchmod(target.fileno(), mode)
        while chunk := source.read(1 << 20):
            target.write(chunk)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) not in (1, 3):
            raise InputError("the arguments are DEST [ARCHIVE WORKDIR]")
        if arguments[0] != "-":
            _make_directory(arguments[0], 0o755)
            copy_bundle(_BUNDLE, arguments[0])
        if arguments[1:]:
            unpack(*arguments[1:])
    except (PacelineError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, PacelineError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
