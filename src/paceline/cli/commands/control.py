"""The commands `scale`, `suspend`, `resume` and `restart`."""

from collections.abc import Callable

import click

from paceline.cli import selection
from paceline.cli.output.terminal import warn
from paceline.cli.selection import Selection
from paceline.client import base, naming
from paceline.client.public import Client
from paceline.client.results import Job
from paceline.errors import InputError


def _for_each(act: Callable[[Client, Job], Job], done: str, selected: Selection) -> None:
    for job, _ in selection.each(selected.jobs(live=True), lambda job: act(selected.client, job)):
        click.echo(f"{job.name} {done}")


@click.command()
@selection.job_name
@click.option("--replicas", type=int, help="Within the role's minimum and maximum.")
@click.option(
    "--remove",
    multiple=True,
    metavar="REPLICA,...",
    help="Remove these replicas, named like worker-1 or by their pods. Can be repeated.",
)
@click.option("--role", help="[default: the only role, or else worker]")
@selection.flags
def scale(
    replicas: int | None, remove: tuple[str, ...], role: str | None, selected: Selection
) -> None:
    """Grow or shrink a job. Training continues until new replicas are warm.

    \b
    paceline scale digits --replicas 3
    paceline scale digits --remove worker-1
    """
    if (replicas is None) != bool(remove):
        raise InputError("give either --replicas N or --remove REPLICA")
    if replicas is None:
        if selected.name is None or selected.selector is not None:
            raise InputError("--remove is for one job; give its name, and no -l")
        names = [each.strip() for text in remove for each in text.split(",")]
        _remove(selected.backend, naming.job_named(selected.name), role, names)
        return
    jobs = selected.jobs(live=True)
    for _, job in selection.each(jobs, lambda job: selected.client.scale(job, replicas, role=role)):
        click.echo(f"{job.name} scaled to {replicas}")
        if shortfall := job.raw["status"]["grant"]["shortfall"]:
            warn(f"the resize must wait: {shortfall}")


def _remove(client: base.Client, name: str, role: str | None, names: list[str]) -> None:
    """Creates a scale request. A request skips unknown names, so they are checked here."""
    from paceline.api import manifest, rules  # slow to import
    from paceline.api.model import load
    from paceline.api.status import Status, from_ranges, slot_name

    view = client.get(name)
    rules.require_live(name, view["status"]["phase"], "scale")
    job, status = load(manifest.Job, view), Status.load(view["status"])
    role = rules.role_named(job, role)
    slots = {slot for slot in status.grant.slots() if slot[0] == role}
    if role in status.roles and (spares := status.roles[role].spares) and spares.indexes:
        slots -= from_ranges({role: spares.indexes})
    removed = {each: (role, rules.index_named(name, role, each)) for each in names}
    if unknown := [each for each, slot in removed.items() if slot not in slots]:
        known = ", ".join(map(slot_name, sorted(slots))) or "none"
        raise InputError(f"the role {role} of {name} has no replica {unknown[0]!r}; it has {known}")
    rules.role_to_scale(
        job, role, view["status"]["roles"][role]["desired"] - len({*removed.values()})
    )
    request = {
        "apiVersion": manifest.API_VERSION,
        "kind": base.SCALE_REQUEST,
        "metadata": {"generateName": f"{name}-", "namespace": job.namespace},
        "spec": {"job": name, "role": role, "removeNames": names},
    }
    (item,) = client.apply_scale_requests([request], "apply")
    click.echo(f"{naming.label(item['request'])} created")
    for warning in naming.request_warnings(item["request"]):
        warn(warning)


@click.command()
@selection.job_name
@selection.flags
def suspend(selected: Selection) -> None:
    """Stop a job's ranks and free its resources, until it is resumed.

    \b
    paceline suspend digits
    paceline suspend -l sweep=lr
    """
    _for_each(Client.suspend, "suspended", selected)


@click.command()
@selection.job_name
@selection.flags
def resume(selected: Selection) -> None:
    """Start a suspended job again.

    \b
    paceline resume digits
    paceline resume -l sweep=lr
    """
    _for_each(Client.resume, "resumed", selected)


@click.command()
@selection.job_name
@selection.flags
def restart(selected: Selection) -> None:
    """Start a new round, with the code that is on disk now. It uses no retry.

    \b
    paceline restart digits
    paceline restart -l sweep=lr
    """
    _for_each(Client.restart, "restarted", selected)
