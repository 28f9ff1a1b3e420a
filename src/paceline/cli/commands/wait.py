"""The command `wait`."""

import time
from typing import cast

import click

from paceline.cli import selection
from paceline.cli.output.terminal import plain, warn
from paceline.client import naming, results
from paceline.client.base import FINAL, SCALE_REQUEST, Client, Job
from paceline.client.following import PHASES, deadline_after
from paceline.errors import InputError, PacelineError

_REQUEST_PHASES = ("Pending", "Scaling", *FINAL)
_ET_OPERATOR_PHASES = {"Scalesucceeded": "Succeeded", "Scalefailed": "Failed"}
_REQUEST_SECONDS = 0.25


@click.command()
@selection.job_name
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
@selection.flags
def wait(phase: str, timeout: float | None, selected: selection.Selection) -> None:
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
    name = selected.name if selected.selector is None else None
    found = naming.find(selected.backend, name) if name else None
    request = found if found and found["kind"] == SCALE_REQUEST else None
    phases = _REQUEST_PHASES if request else PHASES
    if phase not in phases:
        raise InputError(f"--for takes one of {', '.join(phases)}")
    if request:
        _wait_for_request(selected.backend, request, phase, deadline)
        return

    def reach(job: results.Job) -> None:
        seconds = max(deadline - time.monotonic(), 0)
        selected.client.wait(job, cast(results.Phase, phase), timeout=seconds)

    for job, _ in selection.each(selected.jobs(), reach):
        click.echo(f"{job.name} {phase}")
    return


def _wait_for_request(client: Client, request: Job, phase: str, deadline: float) -> None:
    name, uid, last_error = naming.label(request), request["metadata"]["uid"], ""
    while True:
        status = request["status"]
        now = f"{status['phase']}: {plain(status['message'])}"
        # A phase can begin and end between two polls, but its condition remains.
        if phase == status["phase"] or any(c["type"] == phase for c in status["conditions"]):
            return click.echo(f"{name} {phase}")
        if status["phase"] in FINAL:
            raise PacelineError(f"{name} {now}")
        if time.monotonic() >= deadline:
            raise PacelineError(f"timed out; {name} is {now}")
        time.sleep(_REQUEST_SECONDS)
        try:
            latest = client.list_objects(SCALE_REQUEST, request["metadata"]["name"])
        except PacelineError as error:
            if last_error != (last_error := str(error)):
                warn(f"{error}; trying again")
            continue
        if not (same := [each for each in latest if each["metadata"]["uid"] == uid]):
            raise PacelineError(f"{name} was deleted")
        request = same[0]
