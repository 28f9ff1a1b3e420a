"""Selects the jobs for a command, by name or by labels, and works on them in parallel."""

import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import click

from paceline.cli import completion, options
from paceline.cli.output.terminal import print_error, print_object, warn
from paceline.client import base
from paceline.client.naming import job_named
from paceline.client.public import Client, backend_of
from paceline.client.results import Job
from paceline.client.targets import Target
from paceline.errors import InputError, NotFoundError, PacelineError
from paceline.json_types import Json

T = TypeVar("T")
_AT_ONCE = 32


class Selection:
    """The jobs that a command line selects, and a client for them."""

    def __init__(self, name: str | None, selector: str | None, target: Target) -> None:
        self.name, self.selector, self.target = name, selector, target

    @functools.cached_property
    def client(self) -> Client:
        return Client(context=self.target.context, namespace=self.target.namespace, on_warning=warn)

    @property
    def backend(self) -> base.Client:
        return backend_of(self.client)

    def jobs(self, *, live: bool = False, maybe_none: bool = False) -> list[Job]:
        """Returns the selected jobs. With `live`, a selector skips finished jobs."""
        if (self.name is None) == (self.selector is None):
            raise InputError(options.NAME_OR_SELECTOR)
        if self.name is not None:
            return [self.client.get(job_named(self.name))]
        jobs = [job for job in self.client.list(self.selector or "") if not (live and job.finished)]
        if not jobs and maybe_none:
            click.echo("No jobs.", err=True)
        elif not jobs:
            which = "unfinished job" if live else "job"
            raise NotFoundError(f"no {which} matches {self.selector}; `paceline get` lists them")
        return jobs

    def show_each(
        self,
        output: str | None,
        ask: Callable[[Job], Json],
        show: Callable[[Job, Json], None],
        *,
        live: bool = False,
    ) -> None:
        """Prints the answer of `ask` for each job: with `show`, or in the format of -o."""
        items: list[Json] = []
        try:
            for job, answer in each(self.jobs(live=live), ask):
                if not output:
                    click.echo("\n" * bool(items), nl=False)
                    show(job, answer)
                items.append(answer)
        finally:
            if output and items:
                print_object(items[0] if self.name else {"items": items}, output)


def flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds -l, --context and --namespace, and passes them to the command as one `selected`."""

    @functools.wraps(command)
    def call(selector: str | None, target: Target, name: str | None = None, **rest: Any) -> Any:
        return command(selected=Selection(name, selector, target), **rest)

    return options.selector("Instead of a name, all jobs with these labels")(options.target(call))


job_name = click.argument("name", required=False, shell_complete=completion.job_names)


def each(jobs: Sequence[Job], work: Callable[[Job], T]) -> Iterator[tuple[Job, T]]:
    """Runs `work` on several jobs at once, and yields the results in order.

    An error does not stop the other jobs. The command then exits with the highest exit code.
    """
    if len(jobs) == 1:
        yield jobs[0], work(jobs[0])
        return
    outcomes: list[queue.SimpleQueue[T | Exception]] = [queue.SimpleQueue() for _ in jobs]
    waiting = iter(list(zip(jobs, outcomes, strict=True)))  # each thread takes the next item

    def serve() -> None:
        for job, outcome in waiting:
            try:
                outcome.put(work(job))
            except Exception as error:
                outcome.put(error)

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
