"""The command `run`."""

import os
import sys
from typing import Any

import click

from paceline.cli import completion, options
from paceline.cli.launch import WithTorchrunFlags, prepare
from paceline.cli.output.attach import Attachment, Interruptions
from paceline.cli.output.printer import PREFIX_WIDTH
from paceline.client.targets import Target
from paceline.errors import InputError


@click.command(cls=WithTorchrunFlags)
@click.argument("words", nargs=-1, metavar="SCRIPT [ARGS]...", shell_complete=completion.files)
@click.option("--name", help="[default: the script's name, made unique]")
@click.option("-d", "--detach", is_flag=True, help="Print the job's name and leave it running.")
@click.option("--queue", metavar="NAME", help="The queue whose quota the job uses.")
@click.option("--priority", type=int, help="A higher priority starts first, and may preempt.")
@click.option(
    "--spares",
    type=click.IntRange(min=0),
    metavar="N",
    help="Further replicas, which wait to replace a lost replica.",
)
@click.option(
    "--in-place/--no-in-place",
    default=None,
    help="Keep the other ranks of a paceline.train job running through faults and resizes.  "
    "[default: yes, except with NCCL]",
)
@options.keep_state
@options.manifest_flags
@options.ignore_resources
@options.target
@click.pass_obj
def run(
    torchrun_flags: dict[str, str],
    /,
    name: str | None,
    detach: bool,
    queue: str | None,
    priority: int | None,
    in_place: bool | None,
    spares: int | None,
    target: Target,
    **given: Any,
) -> None:
    """Run a script in place of torchrun, or the job in a file, and exit with its result.

    Ctrl-C stops the job; a lost terminal leaves it running.

    \b
    paceline run --nproc-per-node 2 train.py --lr 0.1
    paceline run --name digits --nnodes 1:4 train.py
    paceline run -f job.yaml
    paceline run -d -f job.yaml --name lr-low --set spec.roles.worker.env.LR=0.01
    paceline run --context prod --image IMAGE --workdir . --nnodes 2 train.py

    \b
    torchrun's flags, with hyphens or underscores:
      --nproc-per-node N      Ranks in each replica, or auto, cpu or gpu.
      --nnodes N | MIN:MAX    Replicas, here or as pods. The job starts with MIN.
      --max-restarts N        Retries after failures; -1 for no limit.
                              [default: 0, or 3 if the script is known to resume]
      -m, --module            SCRIPT is a module.
      --no-python             SCRIPT is a command.
    The others are accepted, with a warning if a flag has no effect here.
    """
    launch = prepare(torchrun_flags, name=name, target=target, **given)
    client, spec = launch.client, launch.manifest["spec"]
    if queue is not None:
        spec["queue"] = queue
    if priority is not None:
        spec["priority"] = priority
        spec.pop("priorityClass", None)  # which would take its place
    if spares is not None:
        roles = spec["roles"]
        if len(roles) > 1 and "worker" not in roles:
            raise InputError("--spares is for the role worker; use --set spec.roles.ROLE.spares=N")
        roles["worker" if "worker" in roles else next(iter(roles))]["spares"] = spares
    if in_place is not None:
        spec.setdefault("monitor", {})["inPlace"] = in_place
    if detach:
        click.echo(launch.submit(launch.manifest, "run")["metadata"]["name"])
        return
    stops = Interruptions(client)
    with target.attach_terminal(launch.submission, _terminal_size()) as stdin:
        job = launch.submit(launch.manifest, "run")
        stops.set_job(job)
        click.echo(f"paceline: {job['metadata']['name']} submitted", err=True)
        sys.exit(Attachment(client, job, stdin, stops).follow())


def _terminal_size() -> list[int] | None:
    if not (os.isatty(1) and os.isatty(2)):
        return None
    columns, rows = os.get_terminal_size(1)
    return [rows or 24, max((columns or 80) - PREFIX_WIDTH, 20)]
