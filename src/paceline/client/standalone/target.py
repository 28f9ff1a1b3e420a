"""The `Target` for this machine, where a job inherits its submitter's environment."""

import contextlib
import os
import resource
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paceline.client.base import Client
from paceline.client.standalone.client import LocalClient
from paceline.client.standalone.transport import Transport
from paceline.client.targets import Warn, check_workdir
from paceline.errors import FieldError, InputError
from paceline.home import Home
from paceline.json_types import Json

if TYPE_CHECKING:
    from paceline.api.manifest import Job
    from paceline.client.standalone.stdin import StdinForwarder
    from paceline.formats.bundle import Bundle
    from paceline.protocol.commands.torchrun import Torchrun

_LIMITS = [name for name in dir(resource) if name.startswith("RLIMIT_") and name != "RLIMIT_OFILE"]


class LocalTarget:
    def __init__(self, context: str, namespace: str | None) -> None:
        self.context, self.namespace = context, namespace

    def connect(self, warn: Warn) -> Client:
        return LocalClient(self.namespace)

    def may_have_jobs(self) -> bool:
        return os.path.exists(Home().database)

    def submission(
        self, workdir: str | None, mounts: Sequence[str], ignore_resources: bool
    ) -> Json:
        """Returns the fields of an `api.submission.Submission`."""
        check_workdir(workdir)
        try:
            cwd = os.path.realpath(workdir) if workdir else os.getcwd()
        except FileNotFoundError:
            raise InputError(
                "the current directory has been removed; change to another directory"
            ) from None
        env = {name: value for name, value in os.environ.items() if name}
        umask = os.umask(0o077)  # which is what another thread's file gets meanwhile
        os.umask(umask)
        inherited: Json = {
            "umask": umask,
            "nice": os.getpriority(os.PRIO_PROCESS, 0),
            "limits": {name: resource.getrlimit(getattr(resource, name))[0] for name in _LIMITS},
        }
        if hasattr(os, "sched_getaffinity"):
            inherited["cpus"] = sorted(os.sched_getaffinity(0))
        return {
            "cwd": cwd,
            "env": env | {"PWD": cwd} if workdir else env,
            "inherited": inherited,
            "mounts": dict(map(_mount, mounts)),
            "ignore_resources": ignore_resources,
        }

    def with_other_objects(self, submission: Json, bundle: "Bundle") -> Json:
        from paceline.client.manifests.reading import label_of

        bundle.warnings += [
            each.locate((), f"{label_of(each)} is skipped, because it needs a cluster")
            for each in bundle.companions
        ]
        return submission | {"data": bundle.data}

    def validate(self, job: "Job", submission: Json) -> list[FieldError]:
        from paceline.api.submission import Submission
        from paceline.backends.local.check import check_locally

        return check_locally(job, Submission(**submission))

    def script_role(
        self, call: "Torchrun", image: str | None, workdir: str | None, submission: Json, warn: Warn
    ) -> Json:
        from paceline.client import script

        def gpus() -> int:
            return int(Transport(Home()).call("status")["capacity"].get(script.GPU, 0))

        return script.role_here(call, workdir, gpus) | ({"image": image} if image else {})

    def attach_terminal(
        self, submission: Json, size: list[int] | None
    ) -> contextlib.AbstractContextManager["StdinForwarder"]:
        from paceline.client.standalone.stdin import StdinForwarder

        stdin = StdinForwarder(Home())
        submission["inherited"] |= {"stdin": stdin.path} | ({"terminal": size} if size else {})
        return contextlib.closing(stdin)


def _mount(text: str) -> tuple[str, str]:
    inside, _, local = text.partition("=")
    if not inside.startswith("/") or not inside.strip("/") or not local:
        raise InputError(f"--mount {text}: write PATH=DIR with an absolute PATH, like /data=./data")
    if not os.path.exists(local := os.path.abspath(os.path.expanduser(local))):
        raise InputError(f"--mount {text}: {local} does not exist")
    return os.path.normpath(inside), local
