"""`scale`, `suspend`, `resume`, `restart` and `delete`."""

import click

from paceline.cli import options
from paceline.client.jobs import Job


def _steer(
    context: str | None, namespace: str | None, name: str, verb: str, **details: object
) -> Job:
    client = options.connect(context, namespace)
    return client.steer(client.get(name), verb, **details)


@click.command()
@click.argument("name")
@click.option("--replicas", type=int, required=True, help="Within the role's minimum and maximum.")
@click.option("--role", help="[default: the only role, or else worker]")
@options.target
def scale(
    name: str, replicas: int, role: str | None, context: str | None, namespace: str | None
) -> None:
    """Grow or shrink a job. Training goes on until new replicas are warm.

    \b
    paceline scale digits --replicas 3
    """
    job = _steer(context, namespace, name, "scale", replicas=replicas, role=role)
    click.echo(f"{name} scaled to {replicas}")
    if shortfall := job["status"]["grant"]["shortfall"]:
        options.warn(f"it has to wait: {shortfall}")


@click.command()
@click.argument("name")
@options.target
def suspend(name: str, context: str | None, namespace: str | None) -> None:
    """Stop a job's ranks and free what it holds, until it is resumed.

    \b
    paceline suspend digits
    """
    _steer(context, namespace, name, "suspend")
    click.echo(f"{name} suspended")


@click.command()
@click.argument("name")
@options.target
def resume(name: str, context: str | None, namespace: str | None) -> None:
    """Start a suspended job again.

    \b
    paceline resume digits
    """
    _steer(context, namespace, name, "resume")
    click.echo(f"{name} resumed")


@click.command()
@click.argument("name")
@options.target
def restart(name: str, context: str | None, namespace: str | None) -> None:
    """Start a new round, which reads the script afresh. It costs no retry.

    \b
    paceline restart digits
    """
    _steer(context, namespace, name, "restart")
    click.echo(f"{name} restarted")


@click.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--force", is_flag=True, help="Give the ranks no grace period.")
@options.target
def delete(names: tuple[str, ...], force: bool, context: str | None, namespace: str | None) -> None:
    """Stop jobs and remove them with their logs. Returns when no process is left.

    \b
    paceline delete digits
    """
    client = options.connect(context, namespace)
    for name, job in {name: client.get(name) for name in names}.items():
        client.delete(job, force=force)
        click.echo(f"{name} deleted")
