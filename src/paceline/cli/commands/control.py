"""The commands `scale`, `suspend`, `resume` and `restart`."""

from collections.abc import Callable
from typing import Any

import click

from paceline.cli import options, selection
from paceline.cli.output.terminal import warn
from paceline.client import naming
from paceline.client.base import Client as Backend
from paceline.client.public import Client, backend_of
from paceline.client.results import Job
from paceline.client.targets import Target
from paceline.errors import InputError

_WORKDIR = "paceline.dev/workdir"  # its own module is slow to import


def _for_each(
    act: Callable[[Client, Job], Job],
    done: str,
    name: str | None,
    selector: str | None,
    target: Target,
) -> None:
    client = options.open_client(target)
    jobs = selection.chosen(client, name, selector, live=True)
    for job, _ in selection.each(jobs, lambda job: act(client, job)):
        click.echo(f"{job.name} {done}")


@click.command()
@selection.name_or_selector
@click.option("--replicas", type=int, help="Within the role's minimum and maximum.")
@click.option(
    "--remove",
    multiple=True,
    metavar="REPLICA,...",
    help="Remove these replicas, named like worker-1 or by their pods. Can be repeated.",
)
@click.option("--role", help="[default: the only role, or else worker]")
@options.target
def scale(
    name: str | None,
    selector: str | None,
    replicas: int | None,
    remove: tuple[str, ...],
    role: str | None,
    target: Target,
) -> None:
    """Grow or shrink a job. Training continues until new replicas are warm.

    \b
    paceline scale digits --replicas 3
    paceline scale digits --remove worker-1
    """
    if (replicas is None) != bool(remove):
        raise InputError("give either --replicas N or --remove REPLICA")
    client = options.open_client(target)
    if replicas is None:
        if name is None or selector is not None:
            raise InputError("--remove is for one job; give its name, and no -l")
        names = [each.strip() for text in remove for each in text.split(",")]
        _remove(backend_of(client), naming.job_named(name), role, names)
        return
    jobs = selection.chosen(client, name, selector, live=True)
    for _, job in selection.each(jobs, lambda job: client.scale(job, replicas, role=role)):
        click.echo(f"{job.name} scaled to {replicas}")
        if shortfall := job.raw["status"]["grant"]["shortfall"]:
            warn(f"it has to wait: {shortfall}")


def _remove(client: Backend, name: str, role: str | None, names: list[str]) -> None:
    """Creates a scale request. A request skips unknown names, so they are checked here."""
    from paceline.api import manifest, rules  # slow to import
    from paceline.api.model import load
    from paceline.api.status import Status, slot_name

    view = client.get(name)
    rules.require_live(name, view["status"]["phase"], "scale")
    job, slots = load(manifest.Job, view), Status.load(view["status"]).grant.slots()
    role = rules.role_named(job, role)
    slots = {slot for slot in slots if slot[0] == role}
    leavers = {each: (role, rules.index_named(name, role, each)) for each in names}
    if unknown := [each for each, slot in leavers.items() if slot not in slots]:
        known = ", ".join(map(slot_name, sorted(slots))) or "none"
        raise InputError(f"the role {role} of {name} has no replica {unknown[0]!r}; it has {known}")
    rules.role_to_scale(
        job, role, view["status"]["roles"][role]["desired"] - len({*leavers.values()})
    )
    request = {
        "apiVersion": manifest.API_VERSION,
        "kind": naming.REQUEST_KIND,
        "metadata": {"generateName": f"{name}-", "namespace": job.namespace},
        "spec": {"job": name, "role": role, "removeNames": names},
    }
    (item,) = client.apply_scale_requests([request], "apply")
    click.echo(f"{naming.label(item['request'])} created")
    for warning in naming.request_warnings(item["request"]):
        warn(warning)


@click.command()
@selection.name_or_selector
@options.target
def suspend(**which: Any) -> None:
    """Stop a job's ranks and free its resources, until it is resumed.

    \b
    paceline suspend digits
    paceline suspend -l sweep=lr
    """
    _for_each(Client.suspend, "suspended", **which)


@click.command()
@selection.name_or_selector
@options.target
def resume(**which: Any) -> None:
    """Start a suspended job again.

    \b
    paceline resume digits
    paceline resume -l sweep=lr
    """
    _for_each(Client.resume, "resumed", **which)


@click.command()
@selection.name_or_selector
@options.target
def restart(**which: Any) -> None:
    """Start a new round, with the code that is on disk now. It costs no retry.

    \b
    paceline restart digits
    paceline restart -l sweep=lr
    """
    _for_each(_restart, "restarted", **which)


def _restart(client: Client, job: Job) -> Job:
    restarted = client.restart(job)
    if _WORKDIR in job.raw["metadata"].get("annotations", {}):
        warn(f"{job.name} keeps the code that --workdir has sent; new code needs `apply --replace`")
    return restarted
