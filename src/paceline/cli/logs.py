"""`logs`."""

import sys

import click

from paceline.cli import options
from paceline.cli.printer import Printer
from paceline.client.jobs import is_over
from paceline.client.logs import Record
from paceline.client.watcher import Watcher
from paceline.errors import InputError

POLL_SECONDS = 0.05


@click.command()
@click.argument("name")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option("--role", help="Only this role.")
@click.option("--rank", type=click.IntRange(0), help="Only this rank, without a prefix.")
@click.option("--round", "round_", type=click.IntRange(1), help="Only this round.")
@options.target
def logs(
    name: str,
    follow: bool,
    role: str | None,
    rank: int | None,
    round_: int | None,
    context: str | None,
    namespace: str | None,
) -> None:
    """Print a job's output, from every round.

    \b
    paceline logs digits -f
    paceline logs digits --rank 1 --round 2
    """
    client = options.connect(context, namespace)
    job = client.get(name)
    if role and role not in job["spec"]["roles"]:
        raise InputError(f"{name} has no role {role}; it has {', '.join(job['spec']['roles'])}")

    def wanted(record: Record) -> bool:
        of_rank = rank is None or record.source == str(rank)
        return of_rank and role in (None, record.role) and round_ in (None, record.round)

    read = client.log_reader(job)
    printer = Printer(sys.stdout.buffer, sys.stdout.buffer, prefixes=rank is None)
    watcher = Watcher(client, job) if follow else None
    found = False
    while True:
        last = watcher is None or watcher.deleted or is_over(watcher.job)
        for record in filter(wanted, read(last)):
            printer.add(record)
            found = True
        if last or watcher is None:
            if not found and (rank, round_) != (None, None):
                options.warn(f"{name} has no output of that rank and round")
            return printer.end_all()
        printer.show_unended()
        watcher.advance(POLL_SECONDS)
