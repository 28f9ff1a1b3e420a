"""The command `dashboard`."""

import os
import sys
import threading

import click

from paceline.cli import options
from paceline.cli.output.terminal import warn
from paceline.client.targets import Target

_PORT = 7223


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The port on 127.0.0.1; 0 for any.  [default: {_PORT}, or any if that is taken]",
)
@click.option("--no-open", is_flag=True, help="Only print the address, and open no browser.")
@options.all_namespaces
@options.target
def dashboard(port: int | None, no_open: bool, all_namespaces: bool, target: Target) -> None:
    """Watch and control jobs in a web page, until Ctrl-C.

    \b
    paceline dashboard
    paceline dashboard --context prod -A
    """
    import asyncio  # these are slow to import
    import tempfile

    from paceline.dashboard.routes import Routes
    from paceline.dashboard.server import listen, serve

    with (
        listen(_PORT if port is None else port, or_any=port is None) as listener,
        tempfile.TemporaryDirectory(prefix="paceline-") as private,
    ):

        def announce(address: str) -> None:
            click.echo(address)
            click.echo("Anyone with this address can control your jobs. Ctrl-C stops.", err=True)
            if not no_open and _has_a_browser():
                threading.Thread(target=_open, args=(address, private), daemon=True).start()

        client = target.connect(warn)
        routes = Routes(client, context=target.context or None, all_namespaces=all_namespaces)
        asyncio.run(serve(routes, listener, announce))


def _has_a_browser() -> bool:
    """Returns False without a desktop, where Python would start a text browser."""
    named = any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    return sys.stdout.isatty() and (named or sys.platform == "darwin")


def _open(address: str, directory: str) -> None:
    """Opens the address through a file, because other users can read a command line."""
    import webbrowser
    from pathlib import Path

    path = Path(directory, "dashboard.html")
    path.write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={address}">')
    webbrowser.open(path.as_uri())
