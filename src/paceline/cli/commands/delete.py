"""The command `delete`."""

import click

from paceline.cli import completion, options, selection
from paceline.cli.output.terminal import warn
from paceline.client import naming, queues
from paceline.client.base import in_namespace
from paceline.client.public import Client, backend_of
from paceline.client.results import job_of
from paceline.client.targets import Target
from paceline.errors import InputError, NotFoundError
from paceline.json_types import Json


@click.command()
@click.argument("names", nargs=-1, shell_complete=completion.job_names)
@selection.selector_option
@click.option(
    "-f",
    "--filename",
    "filenames",
    multiple=True,
    metavar="FILE",
    shell_complete=completion.files,
    help="In place of a name, the jobs, scale requests and queues in this file.",
)
@click.option("--force", is_flag=True, help="Give the ranks no grace period.")
@options.target
def delete(
    names: tuple[str, ...],
    selector: str | None,
    filenames: tuple[str, ...],
    force: bool,
    target: Target,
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
    client = options.open_client(target)
    backend = backend_of(client)
    if [bool(names), selector is not None, bool(filenames)].count(True) != 1:
        raise InputError("give either names, -l SELECTOR or -f FILE")
    if selector is not None:
        jobs = selection.chosen(client, None, selector, maybe_none=True)
        # Queued jobs go first, or they would start with the capacity that the others free.
        jobs.sort(key=lambda job: job.phase != "Queued")
        for job, _ in selection.each(jobs, lambda job: client.delete(job, force=force)):
            click.echo(f"{job.name} deleted")
        return
    if filenames:
        _delete_files(client, filenames, target.namespace, force)
        return
    named = {name: queues.find(backend, name) or naming.find(backend, name) for name in names}
    for name, found in named.items():
        _delete(client, name, found, force)


def _delete_files(
    client: Client, filenames: tuple[str, ...], namespace: str | None, force: bool
) -> None:
    """Deletes what the files name. A missing object only warns, so this is safe to repeat."""
    from paceline.client.manifests.submit import names_in  # slow to import

    for where, name in names_in(filenames, namespace, warn):
        backend = in_namespace(backend_of(client), where or client.namespace)
        try:
            if "/" in name:
                found = queues.find(backend, name) or naming.find(backend, name)
            else:
                found = backend.get(name)
        except NotFoundError:
            warn(f"{name} does not exist")
        else:
            _delete(client, name, found, force)


def _delete(client: Client, name: str, found: Json, force: bool) -> None:
    if queues.kind_named(found["kind"]):
        backend_of(client).delete_queue_object(found)
    elif naming.is_request(found):
        backend_of(client).delete_scale_request(found)
    else:
        client.delete(job_of(found), force=force)
    click.echo(f"{name} deleted")
