"""The command `logs`."""

import sys
import time
from collections import deque
from collections.abc import Iterable

import click

from paceline.cli import selection
from paceline.cli.output.printer import Printer
from paceline.cli.output.terminal import warn
from paceline.client.following import Output
from paceline.client.logs import LineJoiner, Record
from paceline.client.watcher import POLL_SECONDS


@click.command()
@selection.job_name
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has ended.")
@click.option("--role", help="Only this role.")
@click.option("--rank", type=click.IntRange(0), help="Only this rank, without a prefix.")
@click.option("--round", "round_", type=click.IntRange(1), help="Only this round.")
@click.option(
    "--tail", type=click.IntRange(0), metavar="N", help="Begin with each job's last N lines."
)
@selection.flags
def logs(
    follow: bool,
    role: str | None,
    rank: int | None,
    round_: int | None,
    tail: int | None,
    selected: selection.Selection,
) -> None:
    """Print a job's output, from every round.

    \b
    paceline logs digits -f --tail 20
    paceline logs digits --rank 1 --round 2
    paceline logs -l sweep=lr --rank 0 -f
    """
    name, out = selected.name, sys.stdout.buffer
    printers = {}
    for job in selected.jobs():
        output = Output(
            selected.backend, job.raw, follow=follow, role=role, rank=rank, round_=round_
        )
        printers[output] = Printer(out, out, prefixes=rank is None, job="" if name else job.name)
    found = tail == 0
    while printers:
        for output, printer in list(printers.items()):
            for record in output.read() if tail is None else _last(output.read(), tail):
                printer.add(record)
                found = True
            if output.ended:
                printers.pop(output).end_all()
            elif name:
                printer.show_unended()
            else:  # several jobs cannot share the cursor, so only whole lines are shown
                printer.flush()
        tail = None  # all that comes later is shown
        time.sleep(POLL_SECONDS if printers else 0)
    if not found and (rank, round_) != (None, None):
        warn(f"{name or selected.selector} has no output of that rank and round")


def _last(records: Iterable[Record], count: int) -> Iterable[Record]:
    """Returns the last lines. An unfinished line counts, and stays open for its remainder."""
    joiner, lines = LineJoiner(), deque[Record](maxlen=count)
    for record in records:
        lines.extend(line._replace(complete=True) for line in joiner.add(record))
    lines.extend(joiner.unended.values())
    return lines
