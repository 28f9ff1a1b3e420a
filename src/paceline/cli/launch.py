"""Turns the command line of `run` or `drill` into one job, ready to be submitted."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from paceline.cli.output.terminal import warn
from paceline.client import script
from paceline.client.base import Client, Job
from paceline.client.targets import Target
from paceline.errors import FieldError, InputError
from paceline.json_types import Json
from paceline.protocol.commands.torchrun import TorchrunError, build, scan_flags

if TYPE_CHECKING:
    from paceline.api.rules import Mode
    from paceline.client.manifests.overrides import Override
    from paceline.client.manifests.submit import Manifests

_FLAG_OF_FIELD = {
    "name": "--name",
    "namespace": "-n",
    "queue": "--queue",
    "priority": "--priority",
    "spares": "--spares",
    "keepState": "--keep-state",
    "processes": "--nproc-per-node",
    "progressPattern": "--progress-pattern",
    **dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], "--nnodes"),
}


class Launch(NamedTuple):
    """The one job that a command line describes."""

    client: Client
    manifest: Job
    submission: Json
    files: "Manifests | None" = None  # None for a script

    @property
    def has_other_objects(self) -> bool:
        """Whether the files hold objects that are not the job's own."""
        files = self.files
        return bool(files and (files.submission.get("objects") or files.queue_objects))

    def submit(self, manifest: Job, mode: "Mode", *, quiet: bool = False) -> Job:
        if self.files:
            with _as_flags():
                self.files.revise(manifest)
            (item,) = self.files.submit(self.client, mode)
        else:
            submission = self.submission | {"gpu_per_rank": True}
            with _as_flags():
                (item,) = self.client.submit([manifest], submission, mode)
        for warning in () if quiet else item["warnings"]:
            warn(warning)
        return dict(item["job"])


class WithTorchrunFlags(click.Command):
    """Takes out torchrun's flags, which follow torchrun's rules, and leaves ours to click."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {
            spelling: parameter.is_flag
            for parameter in self.get_params(ctx)
            if isinstance(parameter, click.Option)
            for spelling in (*parameter.opts, *parameter.secondary_opts)
        }
        try:
            flags, rest = scan_flags(args, own)
        except TorchrunError as error:
            if ctx.resilient_parsing:  # a line that is being completed
                return super().parse_args(ctx, [])
            raise click.UsageError(str(error), ctx) from None
        ctx.obj = {flag: value for flag, value in flags if flag not in own}
        ours = [[flag] if own[flag] else [flag, value] for flag, value in flags if flag in own]
        return super().parse_args(ctx, [*(word for each in ours for word in each), "--", *rest])


def prepare(
    torchrun_flags: dict[str, str],
    *,
    words: tuple[str, ...],
    filenames: tuple[str, ...],
    mounts: tuple[str, ...],
    workdir: str | None,
    ignore_resources: bool,
    target: Target,
    keep_state: str | None,
    name: str | None = None,
    **reading: Any,
) -> Launch:
    """Returns the job. `reading` holds the other values of `options.reading_flags`."""
    if filenames and (words or torchrun_flags):
        raise InputError("give either -f FILE, or torchrun's flags and a script; not both")
    if reading["command"] and not filenames:
        raise InputError("--command goes with -f FILE; without -f, give only the script")
    if (reading["placeholders"] or reading["task_type"]) and not filenames:
        raise InputError("--placeholder and --task-type go with -f FILE, for a Flyte task")
    submission = target.submission(workdir, mounts, ignore_resources)
    client = target.connect(warn)
    kept = {} if keep_state is None else {"keepState": keep_state}
    if filenames:
        from paceline.client.manifests.reading import read_files
        from paceline.client.manifests.submit import Manifests  # slow, and a script does without it

        files = Manifests(read_files(filenames, **reading), submission, target, warn)
        manifest = files.only_job("run", name)
        manifest["spec"] |= kept
        return Launch(client, manifest, submission, files)
    try:
        call = build(torchrun_flags, words, os.environ)
        role = target.script_role(call, reading["image"], workdir, submission, warn)
        manifest = script.job_of(call, role, name, client.namespace)
    except TorchrunError as error:
        raise InputError(str(error)) from None
    manifest["spec"] |= kept
    for note in call.notes():
        warn(note)
    if overrides := reading["overrides"]:
        manifest = _overridden(manifest, overrides)
    return Launch(client, manifest, submission)


def _overridden(manifest: Job, overrides: list["Override"]) -> Job:
    from paceline.api.documents import Document  # slow to import
    from paceline.client.manifests.overrides import overridden
    from paceline.formats import read_bundle

    (document,) = overridden([Document("", manifest, {(): 1})], overrides)
    try:
        read_bundle([document])
    except InputError as error:
        # The other problems come up again on submission, which names their flags.
        if ours := [line for line in str(error).splitlines() if line.startswith("--set")]:
            raise InputError("\n".join(ours)) from None
    return dict(document.value)


@contextlib.contextmanager
def _as_flags() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        flag = _FLAG_OF_FIELD.get(str(error.path[-1]) if error.path else "")
        raise InputError(f"{flag}: {error.problem}" if flag else error.problem) from None
