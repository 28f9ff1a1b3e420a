"""`wait`."""

import time

import click

from paceline.cli import options
from paceline.client import naming
from paceline.client.jobs import FINAL, Client, Job
from paceline.client.watcher import Watcher
from paceline.errors import InputError, PacelineError

_AT_REST = (*FINAL, "Suspended")
_PHASES = ("Queued", "Starting", "Running", "Restarting", "Scaling", *_AT_REST)
_REQUEST_PHASES = ("Pending", "Scaling", *FINAL)
_LONGEST_SECONDS = 10**9
_REQUEST_SECONDS = 0.25


@click.command()
@click.argument("name")
@click.option("--for", "phase", default="Succeeded", show_default=True, metavar="PHASE")
@click.option("--timeout", type=float, metavar="SECONDS", help="[default: none]")
@options.target
def wait(
    name: str, phase: str, timeout: float | None, context: str | None, namespace: str | None
) -> None:
    """Wait for a job or a scale request to reach a phase. Exit 1 as soon as that cannot happen.

    \b
    paceline wait digits
    paceline wait digits --for Running --timeout 60
    paceline wait scalerequest/grow
    """
    # With et-operator's names for a request's ends.
    phase = {"Scalesucceeded": "Succeeded", "Scalefailed": "Failed"}.get(
        phase.title(), phase.title()
    )
    if phase not in (*_PHASES, *_REQUEST_PHASES):
        raise InputError(f"--for takes one of {', '.join(_PHASES)}")
    if timeout is not None and not timeout >= 0:
        raise InputError("--timeout takes a number of seconds, at least 0")
    deadline = time.monotonic() + min(
        _LONGEST_SECONDS if timeout is None else timeout, _LONGEST_SECONDS
    )
    client = options.connect(context, namespace)
    found = naming.find(client, name)
    phases = _REQUEST_PHASES if naming.is_request(found) else _PHASES
    if phase not in phases:
        raise InputError(f"--for takes one of {', '.join(phases)}")
    if naming.is_request(found):
        return _wait_for_request(client, found, phase, deadline)
    watcher = Watcher(client, found)
    while True:
        status = watcher.job["status"]
        now = f"{status['phase']}: {options.plain(status['message'])}"
        # Whoever waits for a job to rest wants its GPUs and files, so its processes must be gone.
        if not (status["phase"] in _AT_REST and status["replicas"]):
            if status["phase"] == phase:
                return click.echo(f"{name} {phase}")
            if status["phase"] in FINAL or watcher.deleted:
                raise PacelineError(f"{name} " + ("was deleted" if watcher.deleted else now))
        if not watcher.advance(max(deadline - time.monotonic(), 0)):
            raise PacelineError(f"timed out; {name} is {now}")


def _wait_for_request(client: Client, request: Job, phase: str, deadline: float) -> None:
    name, trouble = naming.label(request), ""
    while True:
        status = request["status"]
        now = f"{status['phase']}: {options.plain(status['message'])}"
        # A phase may pass between two looks, but it leaves its condition behind.
        if phase == status["phase"] or any(c["type"] == phase for c in status["conditions"]):
            return click.echo(f"{name} {phase}")
        if status["phase"] in FINAL:
            raise PacelineError(f"{name} {now}")
        if time.monotonic() >= deadline:
            raise PacelineError(f"timed out; {name} is {now}")
        time.sleep(_REQUEST_SECONDS)
        try:
            latest = naming.follow(client, request)
        except PacelineError as error:
            if trouble != (trouble := str(error)):
                options.warn(f"{error}; trying again")
            continue
        if latest is None:
            raise PacelineError(f"{name} was deleted")
        request = latest
