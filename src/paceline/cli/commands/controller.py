"""The commands `controller start`, `controller stop` and `controller status`."""

import contextlib
import time
from typing import Any

import click

from paceline.cli import controller_flags, options
from paceline.cli.output.terminal import print_object, warn
from paceline.client.standalone.transport import NoControllerError, Transport
from paceline.errors import InputError, PacelineError
from paceline.home import Home
from paceline.json_types import Json

_STOP_SECONDS = 30


def _refuse_context(_: click.Context, __: click.Parameter, name: str | None) -> None:
    if name:
        raise InputError(
            f"this command is for the local controller, and the context {name} has an operator; "
            "remove --context, or unset PACELINE_CONTEXT"
        )


def _read_bytes(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    from paceline.api.quantities import parse_quantity

    try:
        return None if text is None else min(int(parse_quantity(text)), 2**62)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_no_context = click.option(
    "--context",
    envvar="PACELINE_CONTEXT",
    callback=_refuse_context,
    expose_value=False,
    hidden=True,
)


@click.group()
@_no_context
def controller() -> None:
    """Manage the local controller. Commands start it on demand, and it exits when it is idle.

    \b
    paceline controller status
    """


@controller.command()
@_no_context
@click.option(
    "--capacity",
    metavar="NAME=AMOUNT,...",
    help="The total resources for jobs. '' restores the default, which is the detected GPUs.",
)
@click.option(
    "--keep-jobs",
    type=click.IntRange(1, 10**9),
    metavar="COUNT",
    help="How many finished jobs are kept; the oldest are deleted.  [default: 20000]",
)
@click.option(
    "--keep-logs",
    metavar="BYTES",
    callback=_read_bytes,
    help="The total size of finished jobs' logs; the oldest logs are deleted.  [default: 10Gi]",
)
@controller_flags.scheduler_flags
@controller_flags.local_observability_flags
def start(
    capacity: str | None, keep_jobs: int | None, keep_logs: int | None, **chosen: Any
) -> None:
    """Start the controller, and keep it running when it is idle. Settings are remembered.

    \b
    paceline controller start --capacity cpu=8,nvidia.com/gpu=4
    """
    if capacity:
        from paceline.backends.local.machine import parse_capacity

        parse_capacity(capacity)  # so that a typing error starts nothing
    observing = controller_flags.observability_settings(chosen)
    limits = {"jobs": keep_jobs, "log_bytes": keep_logs}
    keeping = {name: limit for name, limit in limits.items() if limit is not None}
    state = Transport(Home()).call(
        "configure",
        capacity=capacity,
        scheduling=controller_flags.scheduler_settings(chosen),
        observing=observing,
        keeping=keeping,
    )
    _describe(state)


@controller.command()
@_no_context
def stop() -> None:
    """Stop the controller. Running jobs keep training, and the next controller adopts them.

    \b
    paceline controller stop
    """
    import psutil

    try:
        stopped = Transport(Home()).call("stop", start=False)
    except NoControllerError:
        click.echo("not running")
        return
    deadline = time.monotonic() + _STOP_SECONDS
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(stopped["pid"])
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise PacelineError(f"the controller (process {process.pid}) has not stopped")
            time.sleep(0.01)
    click.echo("stopped")
    if stopped["replicas"]:
        warn("jobs are still running; they cannot recover until a command starts the controller")


@controller.command()
@_no_context
@options.output
def status(output: str | None) -> None:
    """Say whether the controller is running, without starting it.

    \b
    paceline controller status -o json
    """
    try:
        state = Transport(Home()).call("status", start=False)
    except NoControllerError:
        state = {"running": False, "pid": None}
    print_object(state, output) if output else _describe(state)


def _describe(state: Json) -> None:
    if not state["running"]:
        click.echo("not running")
        return
    click.echo(f"running as process {state['pid']}" + ("" if state["stays"] else ", until idle"))
    if capacity := state["capacity"]:
        click.echo("capacity: " + ",".join(f"{name}={amount}" for name, amount in capacity.items()))
    if metrics := state.get("metrics"):
        said = metrics.get("problem") or f"{metrics['url']}, token in {metrics['tokenFile']}"
        click.echo(f"metrics: {said}")
    if state.get("webhook"):
        click.echo("webhook: set")
