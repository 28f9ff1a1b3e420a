"""The command `wait`."""

import time
from typing import cast

import click

from paceline.cli import options, selection
from paceline.cli.output.terminal import plain, warn
from paceline.client import naming, results
from paceline.client.base import FINAL, Client, Job
from paceline.client.following import PHASES, deadline_after
from paceline.client.public import backend_of
from paceline.client.targets import Target
from paceline.errors import InputError, PacelineError

_REQUEST_PHASES = ("Pending", "Scaling", *FINAL)
_ET_OPERATOR_PHASES = {"Scalesucceeded": "Succeeded", "Scalefailed": "Failed"}
_REQUEST_SECONDS = 0.25


@click.command()
@selection.name_or_selector
@click.option(
    "--for",
    "phase",
    default="Succeeded",
    show_default=True,
    metavar="PHASE",
    shell_complete=lambda _, __, begun: [each for each in PHASES if each.startswith(begun.title())],
    help="Such as Running, Suspended or Failed.",
)
@click.option("--timeout", type=float, metavar="SECONDS", help="[default: none]")
@options.target
def wait(
    name: str | None, selector: str | None, phase: str, timeout: float | None, target: Target
) -> None:
    """Wait for a job or a scale request to reach a phase. Exit 1 as soon as that cannot happen.

    With -l it waits for every job, and exits 1 if any job does not reach the phase.

    \b
    paceline wait digits
    paceline wait digits --for Running --timeout 60
    paceline wait -l sweep=lr
    paceline wait scalerequest/grow
    """
    phase = _ET_OPERATOR_PHASES.get(phase.title(), phase.title())
    if phase not in (*PHASES, *_REQUEST_PHASES):
        raise InputError(f"--for takes one of {', '.join(PHASES)}")
    if timeout is not None and not timeout >= 0:
        raise InputError("--timeout takes a number of seconds, at least 0")
    deadline = deadline_after(timeout)
    client = options.open_client(target)
    found = naming.find(backend_of(client), name) if name and selector is None else None
    request = found if found and naming.is_request(found) else None
    phases = _REQUEST_PHASES if request else PHASES
    if phase not in phases:
        raise InputError(f"--for takes one of {', '.join(phases)}")
    if request:
        return _wait_for_request(backend_of(client), request, phase, deadline)

    def reach(job: results.Job) -> None:
        client.wait(job, cast(results.Phase, phase), timeout=max(deadline - time.monotonic(), 0))

    jobs = [results.job_of(found)] if found else selection.chosen(client, name, selector)
    for job, _ in selection.each(jobs, reach):
        click.echo(f"{job.name} {phase}")
    return None


def _wait_for_request(client: Client, request: Job, phase: str, deadline: float) -> None:
    name, last_error = naming.label(request), ""
    while True:
        status = request["status"]
        now = f"{status['phase']}: {plain(status['message'])}"
        # A phase may pass between two looks, but it leaves its condition behind.
        if phase == status["phase"] or any(c["type"] == phase for c in status["conditions"]):
            return click.echo(f"{name} {phase}")
        if status["phase"] in FINAL:
            raise PacelineError(f"{name} {now}")
        if time.monotonic() >= deadline:
            raise PacelineError(f"timed out; {name} is {now}")
        time.sleep(_REQUEST_SECONDS)
        try:
            latest = naming.refresh(client, request)
        except PacelineError as error:
            if last_error != (last_error := str(error)):
                warn(f"{error}; trying again")
            continue
        if latest is None:
            raise PacelineError(f"{name} was deleted")
        request = latest
