"""The command `delete`."""

import click

from paceline.cli import completion, selection
from paceline.cli.output.terminal import warn
from paceline.client import naming
from paceline.client.base import JOB, Client, in_namespace
from paceline.errors import InputError, NotFoundError
from paceline.json_types import Json


@click.command()
@click.argument("names", nargs=-1, shell_complete=completion.job_names)
@click.option(
    "-f",
    "--filename",
    "filenames",
    multiple=True,
    metavar="FILE",
    shell_complete=completion.files,
    help="Instead of a name, the jobs, scale requests and queues in this file.",
)
@click.option("--force", is_flag=True, help="Give the ranks no grace period.")
@selection.flags
def delete(
    names: tuple[str, ...], filenames: tuple[str, ...], force: bool, selected: selection.Selection
) -> None:
    """Stop jobs and remove them with their logs. Returns when no process is left.

    A scale request that is deleted before it has changed the size is cancelled.

    \b
    paceline delete digits
    paceline delete -l sweep=lr
    paceline delete -f job.yaml
    paceline delete scalerequest/grow
    paceline delete queue/team-a
    """
    if [bool(names), selected.selector is not None, bool(filenames)].count(True) != 1:
        raise InputError("give either names, -l SELECTOR or -f FILE")
    backend = selected.backend
    if names:
        for name, found in {name: naming.find(backend, name) for name in names}.items():
            _delete(backend, name, found, force)
    elif filenames:
        _delete_files(backend, filenames, selected.target.namespace, force)
    else:
        # Queued jobs go first, or they would start with the capacity that the others free.
        jobs = sorted(selected.jobs(maybe_none=True), key=lambda job: job.phase != "Queued")
        for job, _ in selection.each(jobs, lambda job: selected.client.delete(job, force=force)):
            click.echo(f"{job.name} deleted")


def _delete_files(
    client: Client, filenames: tuple[str, ...], namespace: str | None, force: bool
) -> None:
    """Deletes what the files name. A missing object only warns, so this is safe to repeat."""
    from paceline.client.manifests.submit import names_in  # slow to import

    for where, name in names_in(filenames, namespace, warn):
        there = in_namespace(client, where or client.namespace)
        try:
            found = naming.find(there, name) if "/" in name else there.get(name)
        except NotFoundError:
            warn(f"{name} does not exist")
        else:
            _delete(there, name, found, force)


def _delete(client: Client, name: str, found: Json, force: bool) -> None:
    if found["kind"] == JOB:
        client.delete(found, force=force)
    else:
        client.delete_object(found)
    click.echo(f"{name} deleted")
