"""Turns the command line of `run` or `drill` into one job, ready to be submitted."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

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

Submit = Callable[[Job, "Mode"], list[Json]]
_FLAG_OF_FIELD = {
    "name": "--name",
    "namespace": "-n",
    "queue": "--queue",
    "priority": "--priority",
    "processes": "--nproc-per-node",
    "progressPattern": "--progress-pattern",
    **dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], "--nnodes"),
}


class Launch(NamedTuple):
    """The one job that a command line describes."""

    client: Client
    manifest: Job
    submission: Json
    send: Submit
    has_other_objects: bool = False  # objects that are not the job's own

    def submit(self, manifest: Job, mode: "Mode", *, quiet: bool = False) -> Job:
        (item,) = self.send(manifest, mode)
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
            for spelling in parameter.opts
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
    command: str | None,
    image: str | None,
    placeholders: tuple[str, ...],
    task_type: str | None,
    overrides: list["Override"],
    workdir: str | None,
    ignore_resources: bool,
    target: Target,
    name: str | None = None,
) -> Launch:
    if filenames and (words or torchrun_flags):
        raise InputError("give either -f FILE, or torchrun's flags and a script; not both")
    if command and not filenames:
        raise InputError("--command goes with -f FILE; without it, just name the script")
    if (placeholders or task_type) and not filenames:
        raise InputError("--placeholder and --task-type go with -f FILE, for a Flyte task")
    submission = target.submission(workdir, mounts, ignore_resources)
    client = target.connect(warn)
    if filenames:
        from paceline.client.manifests.reading import read_files
        from paceline.client.manifests.submit import Manifests  # slow, and a script does without it

        bundle = read_files(
            filenames,
            command=command,
            image=image,
            placeholders=placeholders,
            task_type=task_type,
            overrides=overrides,
        )
        files = Manifests(bundle, submission, target, warn)
        manifest = files.only_job("run", name)
        more = bool(files.submission.get("objects") or files.queue_objects)
        return Launch(client, manifest, submission, _from_files(client, files), more)
    try:
        call = build(torchrun_flags, words, os.environ)
        role = target.script_role(call, image, workdir, submission, warn)
        manifest = script.job_of(call, role, name, client.namespace)
    except TorchrunError as error:
        raise InputError(str(error)) from None
    for note in call.notes():
        warn(note)
    if overrides:
        manifest = _overridden(manifest, overrides)
    return Launch(client, manifest, submission, _from_script(client, submission))


def _from_files(client: Client, files: "Manifests") -> Submit:
    def submit(manifest: Job, mode: "Mode") -> list[Json]:
        with _as_flags():
            files.revise(manifest)
        return files.submit(client, mode)

    return submit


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


def _from_script(client: Client, submission: Json) -> Submit:
    def submit(manifest: Job, mode: "Mode") -> list[Json]:
        with _as_flags():
            return client.submit([manifest], submission | {"gpu_per_rank": True}, mode)

    return submit


@contextlib.contextmanager
def _as_flags() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        flag = _FLAG_OF_FIELD.get(str(error.path[-1]) if error.path else "")
        raise InputError(f"{flag}: {error.problem}" if flag else error.problem) from None
