"""Locates the local state, through which clients and the controller find each other."""

import contextlib
import os
import re
import stat
import zlib

from paceline.errors import InputError, PacelineError

# Raise it when a call of the local API changes. The call `stop` works between all versions.
API_VERSION = 2
VERSION_MISMATCH = (
    "the controller is of another version of Paceline; run `paceline controller stop` and try "
    "again. Running jobs keep training, and the next controller adopts them"
)


class Home:
    """One user's state on one host.

    Hosts that share a home directory over NFS each get their own, since processes and locks mean
    nothing elsewhere. Sockets need a short path and a local disk, so they are under /tmp.
    """

    def __init__(self, root: str | None = None) -> None:
        self.root = os.path.abspath(os.path.expanduser(root or _default_root()))
        host = re.sub(r"[^\w.-]", "_", os.uname().nodename) or "host"
        self.state = os.path.join(self.root, "hosts", host)
        try:
            os.makedirs(self.root, 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(self.state), 0o700, exist_ok=True)
            _make_private(self.state)
            # The path is part of the name because a copy of the directory has the same id.
            where = zlib.crc32(os.fsencode(os.path.realpath(self.state)))
            self.runtime = f"/tmp/paceline-{os.geteuid()}-{self._id()}{where:08x}"
        except OSError as error:
            raise InputError(
                f"cannot keep state in {self.root}: {error.strerror}; "
                "set PACELINE_HOME to a directory that you own"
            ) from None
        self.database = os.path.join(self.state, "state.db")
        self.controller_log = os.path.join(self.state, "controller.log")
        self.api_socket = os.path.join(self.runtime, "api")
        self.supervisor_socket = os.path.join(self.runtime, "supervisors")

    def make_runtime(self) -> None:
        try:
            _make_private(self.runtime)
        except OSError as error:
            raise PacelineError(f"cannot use {self.runtime}: {error.strerror}") from None

    def has_runtime(self) -> bool:
        """Checked before connecting, because requests carry the user's environment."""
        if os.path.lexists(self.runtime):
            self.make_runtime()
            return True
        return False

    def job_folder(self, uid: str) -> str:
        return os.path.join(self.state, "jobs", uid)

    def log_folder(self, uid: str) -> str:
        return os.path.join(self.job_folder(uid), "logs")

    def code_folder(self, uid: str) -> str:
        return os.path.join(self.job_folder(uid), "code")

    def _id(self) -> str:
        """Random, so that nobody can claim the runtime directory before us."""
        link = os.path.join(self.state, "id")
        # A symbolic link appears whole or not at all, also on NFS.
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(link)
        with contextlib.suppress(FileExistsError):
            os.symlink(os.urandom(6).hex(), link)
        return os.readlink(link)


def _default_root() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.environ.get("PACELINE_HOME") or os.path.join(state, "paceline")


def _make_private(directory: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(directory, 0o700)
    status = os.lstat(directory)
    # Where NFS squashes root, what root makes belongs to nobody.
    squashed = os.geteuid() == 0 and status.st_uid == 65534 and not directory.startswith("/tmp/")
    if not stat.S_ISDIR(status.st_mode) or (status.st_uid != os.geteuid() and not squashed):
        raise PermissionError(0, f"{directory} is not a directory that belongs to you")
    if status.st_mode & 0o077:
        os.chmod(directory, 0o700)
