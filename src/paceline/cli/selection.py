"""Selects the jobs for a command, by name or by labels, and works on them in parallel."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import click

from paceline.cli import completion, options
from paceline.cli.output.terminal import print_error, print_object
from paceline.client.naming import job_named
from paceline.client.public import Client
from paceline.client.results import Job
from paceline.errors import InputError, NotFoundError, PacelineError
from paceline.json_types import Json

T = TypeVar("T")
_AT_ONCE = 32

selector_option = options.selector("In place of a name, all jobs with these labels")


def name_or_selector(command: options.F) -> options.F:
    name = click.argument("name", required=False, shell_complete=completion.job_names)
    return name(selector_option(command))


def chosen(
    client: Client,
    name: str | None,
    selector: str | None,
    *,
    live: bool = False,
    maybe_none: bool = False,
) -> list[Job]:
    """Returns the selected jobs. With `live`, a selector skips finished jobs."""
    if (name is None) == (selector is None):
        raise InputError(options.NAME_OR_SELECTOR)
    if name is not None:
        return [client.get(job_named(name))]
    jobs = [job for job in client.list(selector or "") if not (live and job.finished)]
    if not jobs and maybe_none:
        click.echo("No jobs.", err=True)
    elif not jobs:
        which = "unfinished job" if live else "job"
        raise NotFoundError(f"no {which} matches {selector}; `paceline get` lists them")
    return jobs


def each(jobs: Sequence[Job], work: Callable[[Job], T]) -> Iterator[tuple[Job, T]]:
    """Runs `work` on several jobs at once, and yields the results in order.

    An error does not stop the other jobs. The command then exits with the highest exit code.
    """
    if len(jobs) == 1:
        yield jobs[0], work(jobs[0])
        return
    outcomes: list[queue.SimpleQueue[T | Exception]] = [queue.SimpleQueue() for _ in jobs]
    waiting = zip(jobs, outcomes, strict=True)
    turn = threading.Lock()

    def serve() -> None:
        while True:
            with turn:
                if (taken := next(waiting, None)) is None:
                    return
            try:
                taken[1].put(work(taken[0]))
            except Exception as error:
                taken[1].put(error)

    # Not an executor's threads, for which Ctrl-C would have to wait.
    for _ in jobs[:_AT_ONCE]:
        threading.Thread(target=serve, daemon=True).start()
    errors = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        if isinstance(result := outcome.get(), PacelineError):
            print_error(result)
            errors.append(result)
        elif isinstance(result, Exception):
            raise result
        else:
            yield job, result
    if errors:
        raise click.exceptions.Exit(max(error.exit_code for error in errors))


def show_each(
    client: Client,
    name: str | None,
    selector: str | None,
    output: str | None,
    ask: Callable[[Job], Json],
    show: Callable[[Job, Json], None],
    *,
    live: bool = False,
) -> None:
    jobs, items = chosen(client, name, selector, live=live), list[Json]()
    try:
        for job, answer in each(jobs, ask):
            if not output:
                click.echo("\n" * bool(items), nl=False)
                show(job, answer)
            items.append(answer)
    finally:
        if output and items:
            print_object(items[0] if name else {"items": items}, output)
