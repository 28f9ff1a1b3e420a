"""`wait`."""

import time

import click

from paceline.cli import options
from paceline.client.jobs import FINAL
from paceline.client.watcher import Watcher
from paceline.errors import InputError, PacelineError

_AT_REST = (*FINAL, "Suspended")
_PHASES = ("Queued", "Starting", "Running", "Restarting", "Scaling", *_AT_REST)
_LONGEST_SECONDS = 10**9


@click.command()
@click.argument("name")
@click.option("--for", "phase", default="Succeeded", show_default=True, metavar="PHASE")
@click.option("--timeout", type=float, metavar="SECONDS", help="[default: none]")
@options.target
def wait(
    name: str, phase: str, timeout: float | None, context: str | None, namespace: str | None
) -> None:
    """Wait for a job to reach a phase. Exit 1 as soon as that cannot happen.

    \b
    paceline wait digits
    paceline wait digits --for Running --timeout 60
    """
    if (phase := phase.title()) not in _PHASES:
        raise InputError(f"--for takes one of {', '.join(_PHASES)}")
    if timeout is not None and not timeout >= 0:
        raise InputError("--timeout takes a number of seconds, at least 0")
    deadline = time.monotonic() + min(
        _LONGEST_SECONDS if timeout is None else timeout, _LONGEST_SECONDS
    )
    client = options.connect(context, namespace)
    watcher = Watcher(client, client.get(name))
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
